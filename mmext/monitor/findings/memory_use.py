"""Findings from the ranks' records of GPU memory and of RAM."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np

from mmext.core.sizes import GIB, MIB, format_size
from mmext.monitor.probes.batch import BatchInfo

from .finding import Finding

_KEPT = 32
ALLOCATOR_REMEDY = (
    'Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to fewer shapes.'
)
LEAK_REMEDY = (
    'Something keeps tensors from step to step: look for a list in a hook, loss or metric that '
    'stores them without .detach().cpu() or .item().'
)
MORE_GPUS = (
    'More GPUs will not help: they split the dataset, while each still holds the whole model and '
    'its own full batch.'
)


class Growth(NamedTuple):
    amount: float
    span: float


class Trend:
    """Tells steady growth from warm-up and a sawtooth. It keeps the latest points, and a sample of all."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float]] = deque(maxlen=_KEPT)
        self._whole: list[tuple[float, float]] = []
        self._seen, self._stride = 0, 1

    def add(self, when: float, value: float) -> None:
        self._recent.append((when, value))
        if self._seen % self._stride == 0:
            self._whole.append((when, value))
            if len(self._whole) == 2 * _KEPT:
                self._whole, self._stride = self._whole[::2], 2 * self._stride
        self._seen += 1

    def growth(self, least: float) -> Growth | None:
        """Growth of ``least`` or more that has kept up its pace."""
        return _steady(self._whole, least) or _steady(list(self._recent), least)


def _steady(points: Sequence[tuple[float, float]], least: float) -> Growth | None:
    if len(points) < 10:
        return None
    # Compare the lowest point of each fifth, which spikes do not move. The first fifth is warm-up.
    cuts = np.linspace(0, len(points), 6).astype(int)[1:]
    floors = [min(points[start:end], key=lambda point: point[1]) for start, end in pairwise(cuts)]
    rises = [after[1] - before[1] for before, after in pairwise(floors)]
    if sum(rises) < least or min(rises) < sum(rises) / 8:
        return None
    return Growth(sum(rises), floors[-1][0] - floors[0][0])


class MemoryJudge:
    def __init__(self) -> None:
        self._trends: dict[int, Trend] = defaultdict(Trend)
        self._train_peaks: dict[int, dict] = {}
        self._train_rounds = 0

    def judge(self, records: list[dict]) -> Iterator[Finding]:
        """``records`` is one round: a record from each rank."""
        records = [record for record in records if 'peak' in record]
        for record in records:
            yield from _fragmentation(record)
            yield from _stray_contexts(record, len(records))
            yield from self._growth(record) if record['mode'] == 'train' else self._val_peak(record)
        if records and records[0]['mode'] == 'train':
            self._train_rounds += 1
            yield from self._imbalance()

    def _growth(self, record: dict) -> Iterator[Finding]:
        rank = record['rank']
        if record['peak'] >= self._train_peaks.get(rank, record)['peak']:
            self._train_peaks[rank] = record
        self._trends[rank].add(record['step'], record['allocated'])
        if growth := self._trends[rank].growth(least=32 * MIB):
            yield Finding(
                'memory_growth',
                rank,
                f'The memory that rank {rank} holds between steps has grown steadily, by '
                f'{format_size(growth.amount)} in {growth.span:.0f} steps. {LEAK_REMEDY}',
            )

    def _val_peak(self, record: dict) -> Iterator[Finding]:
        rank = record['rank']
        training = self._train_peaks.get(rank)
        if training and record['peak'] > 1.1 * training['peak'] + 32 * MIB:
            yield Finding(
                'val_peak',
                rank,
                f'On rank {rank} validation peaks at {format_size(record["peak"])}, above the '
                f'{format_size(training["peak"])} of training, on a batch {_batch(record)}. Lower '
                "val_dataloader.batch_size, its pipeline's scale, or max_per_img in test_cfg.",
            )

    def _imbalance(self) -> Iterator[Finding]:
        # At first, one rank may simply have met a large batch before the others.
        if len(self._train_peaks) < 2 or self._train_rounds < 3:
            return
        *others, highest = sorted(self._train_peaks.values(), key=lambda record: record['peak'])
        usual = median(record['peak'] for record in others)
        if highest['peak'] > 1.5 * usual + 128 * MIB:
            yield Finding(
                'rank_imbalance',
                highest['rank'],
                f'Rank {highest["rank"]} peaks at {format_size(highest["peak"])} and the others at '
                f'about {format_size(usual)}. Its batch was {_batch(highest)}. Resize or crop such '
                'images, or look for code that runs on this rank alone.',
            )


def _batch(record: dict) -> str:
    batch = BatchInfo(**record['batch'])
    return f'{batch} ({", ".join(batch.files[:3])})' if batch.files else str(batch)


def _fragmentation(record: dict) -> Iterator[Finding]:
    # Unused reserved memory is harmless until the allocator has to free it and retry.
    idle = record['reserved'] - record['peak']
    if record['new_retries'] and idle > 0.2 * record['reserved']:
        yield Finding(
            'fragmentation',
            record['rank'],
            f'The allocator of rank {record["rank"]} had to flush and retry '
            f'{record["new_retries"]} times, although {format_size(idle)} of its reserved memory '
            f'was unused even at the peak. {ALLOCATOR_REMEDY}',
        )


def _stray_contexts(record: dict, ranks: int) -> Iterator[Finding]:
    if record['other_contexts'] and ranks > 1:
        numbers = record['device'], record['other_contexts'][0]
        buses = [f' (bus {bus} in nvidia-smi)' for bus in record.get('buses', ())] or ['', '']
        own, other = (f'GPU {number}{bus}' for number, bus in zip(numbers, buses, strict=False))
        yield Finding(
            'stray_context',
            record['rank'],
            f'Rank {record["rank"]} runs on its {own} but also holds a CUDA context on {other}, '
            "which takes that GPU's memory. Look for "
            "torch.load without map_location='cpu', 'cuda:0' in code, or CUDA use at import.",
        )


class HostJudge:
    def __init__(self) -> None:
        self._trends: dict[int, Trend] = defaultdict(Trend)

    def judge(self, record: dict) -> Iterator[Finding]:
        rank, left = record['rank'], record['available']
        self._trends[rank].add(record['step'], record['heap'])
        if growth := self._trends[rank].growth(least=128 * MIB):
            yield Finding(
                'host_memory_growth',
                rank,
                f'The RAM of rank {rank} and its workers has grown steadily, by '
                f'{format_size(growth.amount)} in {growth.span:.0f} steps, the cache aside. It alone '
                f'would use up the {format_size(left)} that is left in '
                f'{left / growth.amount * growth.span:.0f} more. Look for a list that grows in a '
                'hook or transform, or a dataset with serialize_data=False.',
            )
        if left < min(0.05 * record['limit'], 8 * GIB):
            yield Finding(
                'host_memory_low',
                rank,
                f'Only {format_size(left)} of {format_size(record["limit"])} of RAM is left where '
                f'rank {rank} runs, and the kernel may kill the job. Lower num_workers, '
                'prefetch_factor or cache.size.',
            )
