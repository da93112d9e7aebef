"""Lets MMEngine load checkpoints from Hugging Face, and keep them on S3, Google Cloud Storage and Azure."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

from mmengine.fileio import BaseStorageBackend, FileClient, PetrelBackend, get_file_backend
from mmengine.fileio.backends import prefix_to_backends
from mmengine.runner import CheckpointLoader

from mmext.core.errors import naming_missing_packages

from .safe_loading import read_checkpoint

_PACKAGES = dict(s3='s3fs', gs='gcsfs', az='adlfs')
HUB_SCHEME = 'hf://'  # As in hf://timm/resnet18.a1_in1k.


class FsspecBackend(BaseStorageBackend):
    """Those methods of MMEngine's backends that checkpoints need. ``options`` go to fsspec."""

    def __init__(self, scheme: str, **options: object) -> None:
        with naming_missing_packages(f'{scheme}://'):
            import_module(_PACKAGES[scheme])
            import fsspec
        # Another machine may have written since this one last looked.
        self._files = fsspec.filesystem(
            scheme, use_listings_cache=False, skip_instance_cache=True, **options
        )

    def get(self, filepath: str) -> bytes:
        return self._files.cat_file(filepath)

    def get_text(self, filepath: str, encoding: str = 'utf-8') -> str:
        return self.get(filepath).decode(encoding)

    def put(self, obj: bytes, filepath: str) -> None:
        self._files.pipe_file(filepath, obj)

    def copyfile(self, src: str, dst: str) -> None:
        if src.startswith(
            'az://'
        ):  # adlfs only starts a copy, which fails if the source then goes.
            self.put(self.get(src), dst)
        else:
            self._files.cp_file(src, dst)

    def exists(self, filepath: str) -> bool:
        return self._files.exists(filepath)

    def remove(self, filepath: str) -> None:
        self._files.rm_file(filepath)

    def join_path(self, filepath: str, *filepaths: str) -> str:
        return '/'.join([filepath.rstrip('/'), *filepaths])

    def list_dir_or_file(self, dir_path: str, list_dir: bool = True) -> Iterator[str]:
        for entry in self._files.ls(dir_path, detail=True):
            if list_dir or entry['type'] == 'file':
                yield entry['name'].rpartition('/')[2]


def _is_for_fsspec(scheme: str) -> bool:
    """MMEngine gives s3:// to Petrel, which few can install. Those who have it keep it."""
    known = prefix_to_backends.get(scheme)
    is_free = known is None or (known is PetrelBackend and not find_spec('petrel_client'))
    return scheme in _PACKAGES and is_free


def is_on_store(path: str) -> bool:
    """Unlike a local path, a web address or the name of a published model."""
    scheme, is_url, _ = path.partition('://')
    is_known = scheme in _PACKAGES or scheme.rpartition(':')[2] in prefix_to_backends
    return bool(is_url) and is_known and scheme not in ('http', 'https')


def remote_backend(
    path: str, backend_args: Mapping | None = None, file_client_args: Mapping | None = None
) -> BaseStorageBackend | None:
    """What MMEngine's two options mean for this path. None if it is on a disk."""
    scheme, is_url, _ = path.partition('://')
    options = dict(backend_args or file_client_args or {})
    if not is_url and options.get('backend', 'local') in ('local', 'disk'):
        return None
    if file_client_args:
        return FileClient.infer_client(options, path)
    if 'backend' in options:
        return get_file_backend(path, backend_args=options)
    if _is_for_fsspec(scheme):
        return FsspecBackend(scheme, **options)
    if scheme.rpartition(':')[2] not in prefix_to_backends:
        raise ValueError(
            f'{path} is on no store that mmext or MMEngine knows: use s3://, gs:// or az://, or '
            'register a backend for it with mmengine.fileio.register_backend'
        )
    return get_file_backend(path, backend_args=options)


def _load(path: str, map_location: str | Callable | None = None) -> dict:
    with tempfile.NamedTemporaryFile(suffix=f'.{os.path.basename(path)}') as file:
        file.write(FsspecBackend(path.partition('://')[0]).get(path))
        file.flush()
        return read_checkpoint(file.name, map_location)


for _scheme in filter(_is_for_fsspec, _PACKAGES):
    with suppress(KeyError):  # The user has registered a loader for it.
        CheckpointLoader.register_scheme(f'{_scheme}://', _load)


def download(path: str) -> str:
    """The file in Hugging Face's cache. A repository's name may be followed by a file's."""
    owner, _, rest = path.removeprefix(HUB_SCHEME).partition('/')
    repository, _, file = rest.partition('/')
    with naming_missing_packages(path):
        import safetensors  # noqa: F401  (The file would be of no use without it.)
        from huggingface_hub import hf_hub_download
    return hf_hub_download(f'{owner}/{repository}', file or 'model.safetensors')


@CheckpointLoader.register_scheme(HUB_SCHEME, force=True)
def load_from_hub(path: str, map_location: str | Callable | None = None) -> dict:
    file = download(path)
    from safetensors.torch import load_file

    return load_file(file)
