"""Runs where samples are loaded: waits for storage, and names and replaces a sample that fails."""

import math
import random
import time
import traceback
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import count, islice
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
from torch.utils.data import DataLoader, get_worker_info

from mmext.compat.datasets import sample_sources
from mmext.core.errors import error_line
from mmext.core.protocols import DataBatch, HasRecords, MicroBatches, Samples
from mmext.core.random_state import RngState
from mmext.core.storage import Outage, StorageRetry, StorageTimeout, is_passing
from mmext.core.tokens import without_tokens
from mmext.data.bad_images import refusing_bad_images
from mmext.data.samplers.shaped_draws import ShapedDraw

from .policy import Rung, rung_for

# If this many stand-ins fail one after another, the fault lies with their source.
_STAND_INS = 50
# If this many others load while a sample's storage error goes on, the fault lies with that file.
_WITNESSES = 8
T = TypeVar('T')
# Puts the random generators back to where a sample began. It saves copying their state for each.
Rewind = Callable[[], None] | None


class Replaceable(NamedTuple):
    """Asks a guarded loader for a training batch. A plain list of indices gets no stand-ins."""

    indices: Iterable[int]
    seed: str  # From which the stand-ins follow.
    known_bad: Container[int] = ()  # Samples that are not worth waiting for again.


class SampleFailure(NamedTuple):
    sample: int  # Its index.
    file: str
    name: str  # The same wherever a wrapper repeats the sample. A scene has a name for each tile.
    error: str
    traceback: str
    seconds: float
    is_storage: bool = False  # Whether the error is of a kind that passes.


class RepairedBatch(NamedTuple):
    """What a guarded loader gives for a batch in which samples failed, or had to be waited for."""

    batch: DataBatch  # None if one of them found no stand-in.
    failures: list[SampleFailure]
    outages: list[Outage]


@runtime_checkable
class _LoadsBatches(Protocol):
    def __getitems__(self, indices: list[int]) -> list: ...


class _GuardedSamples:
    """Takes the dataset's place for torch, which hands ``__getitems__`` a whole request."""

    def __init__(self, dataset: Samples, storage: StorageRetry) -> None:
        self.dataset, self._storage = dataset, storage
        self._loads_batches = isinstance(dataset, _LoadsBatches) and bool(dataset.__getitems__)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, request: Replaceable | list) -> list | RepairedBatch:
        if isinstance(request, MicroBatches):
            return MicroBatches(map(self.__getitems__, request))
        indices = request.indices if isinstance(request, Replaceable) else request
        if self._loads_batches and isinstance(self.dataset, _LoadsBatches):
            load = partial(self.dataset.__getitems__, list(indices))
            # Loading them one by one will tell which has failed.
            with suppress(Exception):
                return _patiently(load, self._storage, lambda _: 'a batch')
        if not isinstance(request, Replaceable):
            return [load_or_raise(self.dataset, index, self._storage) for index in indices]
        earlier = len(self._storage.outages)  # A fork has copies of its rank's.
        samples: list[dict] = []
        failures: list[SampleFailure] = []
        seed_sample = getattr(indices, 'seed_sample', None)
        for place, index in enumerate(indices):
            rewind = partial(seed_sample, place) if seed_sample else None
            for candidate in self._itself_then_stand_ins(index, request.seed):
                if not isinstance(sample := self._try(candidate, request, rewind), SampleFailure):
                    samples.append(sample)
                    break
                failures.append(sample)
                rewind = None  # A stand-in goes on from where the failure left the generators.
            else:
                return RepairedBatch(None, failures, [])
        outages, self._storage.outages[earlier:] = self._storage.outages[earlier:], []
        return RepairedBatch(samples, failures, outages) if failures or outages else samples

    def _try(self, index: int, request: Replaceable, rewind: Rewind) -> dict | SampleFailure:
        """A failure is the sample's own. Raises if the storage fails for other samples too."""
        for storage in [None] * (index in request.known_bad) + [self._storage]:
            sample = try_to_load(self.dataset, index, storage, rewind)
            is_storage = isinstance(sample, SampleFailure) and sample.is_storage
            if not is_storage or self._others_load(index, request.seed):
                return sample
        assert isinstance(sample, SampleFailure)
        raise StorageTimeout(
            f'The storage fails for other samples too. {sample.error.removeprefix("StorageTimeout: ")}'
        )

    def _others_load(self, index: int, seed: str) -> bool:
        others = islice(self._itself_then_stand_ins(index, seed), 1, 1 + _WITNESSES)
        tries = (try_to_load(self.dataset, other) for other in others)
        return not any(isinstance(one, SampleFailure) and one.is_storage for one in tries)

    @cached_property
    def _sources(self) -> np.ndarray:
        return sample_sources(self.dataset)[0]

    def _itself_then_stand_ins(self, index: int, seed: str) -> Iterator[int]:
        """Those of its source and orientation first, so that the batch keeps its mix and shape."""
        yield index
        peers = np.flatnonzero(self._sources == self._sources[index])
        peers = peers[peers != index]
        places = random.Random(f'{seed} {index}').sample(
            range(len(peers)), min(_STAND_INS, len(peers))
        )
        chosen, slope = peers[places].tolist(), self._slope(index)
        if isinstance(index, ShapedDraw) and chosen:
            chosen.sort(key=lambda peer: abs(self._slope(peer) - slope))
            # Only the first, since the step's shape may be what fails.
            yield ShapedDraw(chosen.pop(0), index.shape_seed)
        yield from sorted(chosen, key=lambda peer: (self._slope(peer) > 0) != (slope > 0))

    def _slope(self, index: int) -> float:
        """The angle by which an image's diagonal is steeper than a square's. A portrait's is above 0."""
        record = _record(self.dataset, index)
        width, height = record.get('width') or 0, record.get('height') or 0
        return math.atan2(height - width, height + width)


def load_or_raise(dataset: Samples, index: int, storage: StorageRetry | None = None) -> dict:
    """For a sample that is scored, and so can have no stand-in."""
    try:
        return _load(dataset, index, storage)
    except (MemoryError, StorageTimeout):
        raise
    except Exception as error:
        raise ValueError(
            f'{_culprit(dataset, index, error)[0]} cannot be loaded, and a score without it '
            'would be wrong. Repair it, or take it out of the annotations; `mmext check CONFIG '
            f'--data` lists all such files. {" ".join(error_line(error).split())}'
        ) from error


def try_to_load(
    dataset: Samples, index: int, storage: StorageRetry | None = None, rewind: Rewind = None
) -> dict | SampleFailure:
    began = time.perf_counter()
    try:
        return _load(dataset, index, storage, rewind)
    except Exception as error:
        is_storage = is_passing(error)
        if not is_storage and rung_for(error, may_leave_out=True) is Rung.TRY_AGAIN:
            raise
        own = error.__cause__ if isinstance(error, StorageTimeout) else None
        file, name = _culprit(dataset, index, own or error)
        lines = ''.join(traceback.format_exception(error, limit=-4))
        seconds = time.perf_counter() - began
        return SampleFailure(int(index), file, name, error_line(error), lines, seconds, is_storage)


def _load(
    dataset: Samples, index: int, storage: StorageRetry | None, rewind: Rewind = None
) -> dict:
    return _patiently(
        lambda: dataset[index], storage, lambda e: _culprit(dataset, index, e)[0], rewind
    )


def _patiently(
    load: Callable[[], T],
    storage: StorageRetry | None,
    file_of: Callable[[Exception], str],
    rewind: Rewind = None,
) -> T:
    """Each try draws the same random numbers, so that a wait changes nothing."""
    if storage and not rewind:
        rewind = RngState().restore
    tries = count()

    def attempt() -> T:
        if next(tries) and rewind:
            rewind()
        try:
            with refusing_bad_images():
                return load()
        except Exception as error:
            if not is_passing(error):
                _raise_if_away(file_of(error))
            raise

    return storage.call(attempt, file_of) if storage else attempt()


def _raise_if_away(file: str) -> None:
    """GDAL and OpenCV say that a file is damaged, or nothing, where the disk has failed to answer."""
    try:
        with open(file, 'rb') as opened:
            opened.read(1)
    except OSError as error:
        if is_passing(error):
            raise


def _record(dataset: Samples, index: int) -> dict:
    with suppress(Exception):
        return dataset.get_data_info(index) if isinstance(dataset, HasRecords) else {}
    return {}


def _culprit(dataset: Samples, index: int, error: BaseException) -> tuple[str, str]:
    """The file and the name of the sample that failed.

    That is the record which the innermost transform held: Mosaic loads other samples than its own.
    """
    values = (
        v for frame, _ in traceback.walk_tb(error.__traceback__) for v in frame.f_locals.values()
    )
    held = [value for value in values if isinstance(value, dict) and value.get('img_path')]
    record = held[-1] if held else _record(dataset, index)
    path = getattr(error, 'scene_name', None) or record.get('img_path')
    file = without_tokens(str(path or f'sample {index}'))
    return file, f'{file} {record.get("sample_idx", "")}'


def _collate(collate: Callable[[list], DataBatch], samples: list | RepairedBatch) -> DataBatch:
    if isinstance(samples, MicroBatches):
        return MicroBatches(_collate(collate, each) for each in samples)
    if not isinstance(samples, RepairedBatch):
        return collate(samples)
    return samples._replace(
        batch=collate(samples.batch) if isinstance(samples.batch, list) else None
    )


def _start_worker(own_start: Callable[[int], None] | None, worker: int) -> None:
    info = get_worker_info()  # It is frozen, but a user's code expects its own dataset there.
    object.__setattr__(info, 'dataset', info.dataset.dataset)
    if own_start:
        own_start(worker)


def guarded_parts(loader: DataLoader, storage: StorageRetry) -> dict[str, object]:
    """With these, it takes ``Replaceable`` requests, and names the file if any other one fails."""
    return dict(
        dataset=_GuardedSamples(loader.dataset, storage),
        collate_fn=partial(_collate, loader.collate_fn),
        worker_init_fn=partial(_start_worker, loader.worker_init_fn),
    )
