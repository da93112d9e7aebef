"""Raises an error for an image that loads, but is cut short or is not the labelled size."""

import copy
import io
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from mmengine import fileio
from mmengine.dataset import BaseDataset
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from mmext.compat.classes import loaded_classes
from mmext.compat.patches import Patches
from mmext.core.protocols import Samples

if TYPE_CHECKING:
    from mmcv.transforms import LoadImageFromFile

_BACKEND = 'mmext_whole_jpegs'
_LOADER = 'mmcv.transforms.LoadImageFromFile'
_JPEG_START, _JPEG_END = b'\xff\xd8', b'\xff\xd9'
_ORIENTATION = 0x0112  # In EXIF. From 5 on, it swaps the width and the height.


class WrongSize(ValueError):
    """The image's size is not the size that its labels give, so they would be misplaced."""

    def __str__(self) -> str:
        (rows, columns), width, height = self.args
        return f'it has {columns} x {rows} pixels, and its labels give {width} x {height}'


@contextmanager
def refusing_bad_images() -> Iterator[None]:
    """Makes mmcv's ``LoadImageFromFile`` check each image, from whichever storage it reads."""
    with Patches() as patches:
        for loader in loaded_classes(_LOADER):
            patches.wrap(loader, 'transform', _load)
        yield


def _load(load: Callable, transform: 'LoadImageFromFile', results: dict) -> dict | None:
    width, height = results.get('width'), results.get('height')
    checking = copy.copy(transform)
    storage = {name: getattr(transform, name) for name in ('backend_args', 'file_client_args')}
    checking.backend_args, checking.file_client_args = dict(storage, backend=_BACKEND), None
    loaded = load(checking, results)
    if loaded and width and height:
        rows, columns = loaded['ori_shape']
        if max(abs(columns - float(width)), abs(rows - float(height))) >= 1:
            raise WrongSize((rows, columns), width, height)
    return loaded


@fileio.register_backend(_BACKEND, force=True)
class _WholeJpegs(fileio.BaseStorageBackend):
    """Reads as the transform would, but refuses a cut JPEG, whose rest OpenCV would make up."""

    def __init__(self, backend_args: dict | None, file_client_args: dict | None) -> None:
        self._backend_args, self._client_args = backend_args, file_client_args

    def get(self, filepath: str) -> bytes:
        if self._client_args is None:
            content = fileio.get(filepath, backend_args=self._backend_args)
        else:
            content = fileio.FileClient.infer_client(self._client_args, filepath).get(filepath)
        # Some cameras add data after the end, so only a decoder can tell.
        if bytes(content[:2]) == _JPEG_START and bytes(content[-2:]) != _JPEG_END:
            with suppress(SyntaxError), JpegImageFile(io.BytesIO(content)) as image:
                image.draft(None, (1, 1))  # An eighth of the size is the quickest way to the end.
                image.load()
        return content

    def get_text(self, filepath: str) -> str:
        return self.get(filepath).decode()


def suspect_images(leaf: Samples) -> list[int]:
    """The samples whose local file is absent, or has a suspicious header or end."""
    if not isinstance(leaf, BaseDataset) or not leaf.pipeline.transforms:
        return []
    loader = leaf.pipeline.transforms[0]
    if type(loader) not in loaded_classes(_LOADER) or loader.backend_args:
        return []
    with ThreadPoolExecutor(16, 'mmext-images') as threads:
        flags = threads.map(lambda index: _is_suspect(leaf.get_data_info(index)), range(len(leaf)))
        return [index for index, is_suspect in enumerate(flags) if is_suspect]


def _is_suspect(record: dict) -> bool:
    if not isinstance(path := record.get('img_path'), str) or '://' in path:
        return False
    try:
        with open(path, 'rb') as file, Image.open(file) as image:
            is_jpeg = isinstance(image, JpegImageFile)
            is_turned = is_jpeg and image.getexif().get(_ORIENTATION, 1) >= 5
            size = image.size[:: -1 if is_turned else 1]
            file.seek(-2, os.SEEK_END)
            stated = record.get('width') or size[0], record.get('height') or size[1]
            return size != stated or (is_jpeg and file.read() != _JPEG_END)
    except Exception:  # The pipeline's own decoder decides.
        return True
