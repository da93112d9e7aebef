"""Makes an error of an image that loads, but is not the one that was labelled."""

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
    """The labels of such an image lie elsewhere."""

    def __str__(self) -> str:
        (rows, columns), width, height = self.args
        return f'it has {columns} x {rows} pixels, and its labels give {width} x {height}'


@contextmanager
def refusing_bad_images() -> Iterator[None]:
    """For mmcv's ``LoadImageFromFile``, from whichever storage it reads."""
    with Patches() as patches:
        for loader in loaded_classes(_LOADER):
            patches.wrap(loader, 'transform', _load)
        yield


def _load(load: Callable, transform: 'LoadImageFromFile', results: dict) -> dict | None:
    width, height = results.get('width'), results.get('height')
    checking = copy.copy(transform)
    own = {name: getattr(transform, name) for name in ('backend_args', 'file_client_args')}
    checking.backend_args, checking.file_client_args = dict(own, backend=_BACKEND), None
    loaded = load(checking, results)
    if loaded and width and height:
        rows, columns = loaded['ori_shape']
        if max(abs(columns - float(width)), abs(rows - float(height))) >= 1:
            raise WrongSize((rows, columns), width, height)
    return loaded


@fileio.register_backend(_BACKEND, force=True)
class _WholeJpegs(fileio.BaseStorageBackend):
    """Reads as a transform with these options does. OpenCV would make up the rest of a short JPEG."""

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
    """The samples whose file on a disk is absent, or has a header or an end that gives doubt."""
    steps = leaf.pipeline.transforms if isinstance(leaf, BaseDataset) else []
    if not (steps and type(steps[0]) in loaded_classes(_LOADER)) or steps[0].backend_args:
        return []
    assert isinstance(leaf, BaseDataset)
    with ThreadPoolExecutor(16, 'mmext-images') as threads:
        doubts = threads.map(
            lambda index: _gives_doubt(leaf.get_data_info(index)), range(len(leaf))
        )
        return [index for index, doubt in enumerate(doubts) if doubt]


def _gives_doubt(record: dict) -> bool:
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
