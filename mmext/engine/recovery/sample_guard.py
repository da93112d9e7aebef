"""Runs where samples are loaded: names the file of one that fails, and puts another in its place."""

import random
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from torch.utils.data import DataLoader, get_worker_info

from mmext.compat.datasets import sample_sources
from mmext.core.errors import error_line
from mmext.core.protocols import DataBatch, HasRecords, Samples
from mmext.core.tokens import without_tokens
from mmext.data.bad_images import refusing_bad_images

# If this many stand-ins fail one after another, the fault lies with their source.
_STAND_INS = 50


class Replaceable(NamedTuple):
    """Asks a guarded loader for a training batch. A plain list of indices gets no stand-ins."""

    indices: Iterable[int]
    seed: str  # From which the stand-ins follow.


class SampleFailure(NamedTuple):
    sample: int  # Its index.
    file: str
    name: str  # The same wherever a wrapper repeats the sample. A scene has a name for each tile.
    error: str
    traceback: str
    seconds: float


class RepairedBatch(NamedTuple):
    """What a guarded loader gives for a batch in which samples failed."""

    batch: DataBatch  # None if one of them found no stand-in.
    failures: list[SampleFailure]


@runtime_checkable
class _LoadsBatches(Protocol):
    def __getitems__(self, indices: list[int]) -> list: ...


class _GuardedSamples:
    """Takes the dataset's place for torch, which hands ``__getitems__`` a whole request."""

    def __init__(self, dataset: Samples) -> None:
        self.dataset = dataset
        self._loads_batches = isinstance(dataset, _LoadsBatches) and bool(dataset.__getitems__)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, request: Replaceable | list[int]) -> list | RepairedBatch:
        indices = request.indices if isinstance(request, Replaceable) else request
        if self._loads_batches and isinstance(self.dataset, _LoadsBatches):
            # Loading them one by one will tell which has failed.
            with suppress(Exception), refusing_bad_images():
                return self.dataset.__getitems__(list(indices))
        if not isinstance(request, Replaceable):
            return [load_or_raise(self.dataset, index) for index in indices]
        samples: list[dict] = []
        failures: list[SampleFailure] = []
        for index in indices:
            for candidate in self._itself_then_stand_ins(index, request.seed):
                if not isinstance(sample := try_to_load(self.dataset, candidate), SampleFailure):
                    samples.append(sample)
                    break
                failures.append(sample)
            else:
                return RepairedBatch(None, failures)
        return RepairedBatch(samples, failures) if failures else samples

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
        portrait = self._is_portrait(index)
        yield from sorted(
            peers[places].tolist(), key=lambda peer: self._is_portrait(peer) != portrait
        )

    def _is_portrait(self, index: int) -> bool:
        record = _record(self.dataset, index)
        return (record.get('width') or 0) < (record.get('height') or 0)


def load_or_raise(dataset: Samples, index: int) -> dict:
    """For a sample that is scored, and so can have no stand-in."""
    try:
        with refusing_bad_images():
            return dataset[index]
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f'{_culprit(dataset, index, error)[0]} cannot be loaded, and a score without it '
            'would be wrong. Repair it, or take it out of the annotations; `mmext check CONFIG '
            f'--data` lists all such files. {" ".join(error_line(error).split())}'
        ) from error


def try_to_load(dataset: Samples, index: int) -> dict | SampleFailure:
    began = time.perf_counter()
    try:
        with refusing_bad_images():
            return dataset[index]
    except MemoryError:  # The machine's fault, and not the sample's.
        raise
    except Exception as error:
        file, name = _culprit(dataset, index, error)
        lines = ''.join(traceback.format_exception(error, limit=-4))
        return SampleFailure(
            int(index), file, name, error_line(error), lines, time.perf_counter() - began
        )


def _record(dataset: Samples, index: int) -> dict:
    with suppress(Exception):
        return dataset.get_data_info(index) if isinstance(dataset, HasRecords) else {}
    return {}


def _culprit(dataset: Samples, index: int, error: Exception) -> tuple[str, str]:
    """The file and the name of the sample that failed.

    That is the record which the innermost transform held: Mosaic loads other samples than its own.
    """
    values = (
        v for frame, _ in traceback.walk_tb(error.__traceback__) for v in frame.f_locals.values()
    )
    held = [value for value in values if isinstance(value, dict) and value.get('img_path')]
    record = held[-1] if held else _record(dataset, index)
    file = without_tokens(str(record.get('img_path') or f'sample {index}'))
    return file, f'{file} {record.get("sample_idx", "")}'


def _collate(collate: Callable[[list], DataBatch], samples: list | RepairedBatch) -> DataBatch:
    if not isinstance(samples, RepairedBatch):
        return collate(samples)
    return RepairedBatch(
        collate(samples.batch) if isinstance(samples.batch, list) else None, samples.failures
    )


def _start_worker(own_start: Callable[[int], None] | None, worker: int) -> None:
    info = get_worker_info()  # It is frozen, but a user's code expects its own dataset there.
    object.__setattr__(info, 'dataset', info.dataset.dataset)
    if own_start:
        own_start(worker)


def guarded_parts(loader: DataLoader) -> dict[str, object]:
    """With these, it takes ``Replaceable`` requests, and names the file if any other one fails."""
    return dict(
        dataset=_GuardedSamples(loader.dataset),
        collate_fn=partial(_collate, loader.collate_fn),
        worker_init_fn=partial(_start_worker, loader.worker_init_fn),
    )
