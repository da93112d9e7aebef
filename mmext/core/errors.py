"""Errors that several folders raise."""

import pickle
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from .tokens import without_tokens

_INSTALL_COMMANDS = {
    'torch': 'pip install torch',
    'torchvision': 'pip install torchvision',
    'mmengine': 'pip install mmengine',
    'hotcoco': 'pip install hotcoco (the "coco" extra of mmext)',
    **dict.fromkeys(
        ('huggingface_hub', 'safetensors'),
        'pip install huggingface_hub safetensors (the "pretrained" extra of mmext)',
    ),
    'pyarrow': 'pip install pyarrow (the "parquet" extra of mmext)',
    's3fs': 'pip install s3fs (the "s3" extra of mmext)',
    'gcsfs': 'pip install gcsfs (the "gs" extra of mmext)',
    'adlfs': 'pip install adlfs (the "az" extra of mmext)',
    'mmcv': 'pip install "mmcv-lite<2.2" torchvision (in the "lite" extra of mmext)',
    'mmdet': 'pip install mmdet "setuptools<81" (in the "lite" extra of mmext)',
    **dict.fromkeys(
        ('mmseg', 'ftfy', 'regex'),
        'pip install mmsegmentation ftfy regex (the "seg" extra of mmext), or with mmcv 2.2 '
        'onedl-mmsegmentation',
    ),
    **dict.fromkeys(
        ('mmrotate', 'faster_coco_eval'),
        'pip install onedl-mmrotate (the "rotated" extra of mmext), beside onedl-mmdetection and '
        'an mmcv with its operators, as in the stack of `make env STACK=modern`',
    ),
    **dict.fromkeys(
        ('pyogrio', 'pyproj', 'rasterio', 'shapely', 'scipy', 'yaml', 'PIL'),
        'pip install rasterio pyogrio pyproj shapely scipy pyyaml pillow (the "raster" extra of '
        'mmext)',
    ),
}

TRUST_VARIABLE = 'TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'
# How torch, under weights_only, words a class that is not on its list.
_UNLISTED = re.compile(r"(?:GLOBAL |Can only .* but got (?:<class ')?)([\w.]+)")
# How gloo, NCCL and the store word the death of another process.
_LOST_CONTACT = re.compile(
    r'Connection (closed|reset|refused|was likely closed)|Broken pipe|Socket Timeout|'
    r'Timed out (waiting|after|initializing)|NCCL (error|communicator)|connectFullMesh'
)


class DeliberateError(RuntimeError):
    """Ends a job that would hang, never end, or learn nothing. No restart follows it.

    mmext's hooks swallow any other error of their own.
    """


class SpoiltWeights(DeliberateError):
    """A parameter is not finite. Every rank finds that at the same point."""

    def __init__(self, evidence: str) -> None:
        super().__init__(
            f'{evidence}, so no checkpoint is written. Lower the learning rate or set clip_grad, and '
            'go on from an earlier checkpoint.'
        )
        self.evidence = evidence


class PeerFailed(RuntimeError):
    """Another rank's error has ended the job."""


class MissingOperator(DeliberateError):
    """The model has called one of mmcv's operators that is neither compiled nor supplied."""


class WrongNumClasses(DeliberateError, ValueError):
    """A head of the model has another number of classes than the data."""


class UnlistedClass(ValueError):
    """A checkpoint is whole, but holds an object that torch builds only from a trusted file."""


class CannotRepeat(Exception):
    """A step that ran out of memory cannot be done again with the same result."""


class CannotShare(Exception):
    """Says why each rank has to read a dataset's annotations for itself."""


class JobStopped(SystemExit):
    """A signal has stopped the job, with no work lost. The status is 128 + the signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


def is_lost_contact(error: BaseException) -> bool:
    """Whether the error only follows from another rank's end."""
    if isinstance(error, PeerFailed):
        return True
    own = isinstance(error, DeliberateError)
    return isinstance(error, RuntimeError) and not own and bool(_LOST_CONTACT.search(str(error)))


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and those in whose handling it was raised."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        seen.append(link)
        yield link
        link = link.__cause__ or link.__context__


def error_line(error: BaseException) -> str:
    return without_tokens(f'{type(error).__name__}: {error}').strip().removesuffix(':')


@contextmanager
def naming_missing_packages(user: str) -> Iterator[None]:
    """Turn the absence of an optional package into one line that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or '').partition('.')[0]
        if package not in _INSTALL_COMMANDS:
            raise
        raise ImportError(f'{user} needs {package}: {_INSTALL_COMMANDS[package]}') from None


@contextmanager
def naming_unlisted_classes(path: str) -> Iterator[None]:
    """torch's own message is a page long, and asks for a change to MMEngine's code."""
    try:
        yield
    except pickle.UnpicklingError as error:
        if not (found := _UNLISTED.search(str(error))):
            raise
        raise UnlistedClass(
            f'{without_tokens(path)} holds a {found[1]}, and torch does not load that since it '
            f'could run code. If you trust the file, set {TRUST_VARIABLE}=1'
        ) from None


def check_format(stored: int, newest: int, what: str) -> None:
    """Refuse ``what`` if a later mmext wrote it."""
    if stored > newest:
        raise ValueError(
            f'{what} is in format {stored}, and this mmext reads up to format {newest}: '
            'upgrade mmext'
        )
