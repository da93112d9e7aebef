"""Findings from the host memory records of a rank."""

from collections import defaultdict
from collections.abc import Iterator

from mmext.core.sizes import GIB, MIB, format_size

from .finding import Finding
from .trend import Trend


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
