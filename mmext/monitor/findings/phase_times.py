"""Findings from the phase times of all ranks.

Time that a rank spent waiting for a CPU is taken off first: a noisy machine is not a slow rank.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from statistics import median

from .finding import Finding

# Less than this, in all, is not worth a finding.
_LEAST_SECONDS = 1.0
_LEAST_STEPS = 5
_LEAST_SAMPLES = 10
_VAL_REMEDIES = dict(
    val_step=(
        'steps',
        'More detections pass score_thr as a model learns: raise it, or lower nms_pre or max_per_img.',
    ),
    val_data=(
        'data',
        'Look at HostMemoryHook for swapping or a cache that no longer fits, and at the disk.',
    ),
    metric=(
        'metric',
        'It grows with the detections: raise score_thr, lower max_per_img, or validate on fewer images.',
    ),
)


def _net(record: dict, phase: str) -> float:
    return record['seconds'][phase] - record['unscheduled'][phase]


def is_host_bound(launching: float, backlog: float) -> bool:
    """Whether the GPU had all but finished a backward pass once the host had launched it.

    No other part of a step gives the GPU as much work for each launch, so it waits in those too.
    """
    return backlog < 0.05 * launching


class TimeJudge:
    def __init__(
        self, resumed: bool = False, has_cache: bool = False, has_fast_step: bool = False
    ) -> None:
        self._has_fast_step = has_fast_step
        self._sampled = self._bound = 0  # Backward passes that are not yet judged.
        self._has_cache = has_cache  # Whether the training data comes through the raster cache.
        # For each rank: the steps not yet judged, and their time.
        self._training: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._latest: dict[tuple[int, str], deque[float]] = defaultdict(lambda: deque(maxlen=3))
        self._quickest: dict[tuple[int, str], float] = {}
        # A resumed run has not seen all of the training that led up to its first pause.
        self._since = dict.fromkeys(('metric', 'checkpoint'), math.inf if resumed else 0.0)

    def judge(self, records: list[dict]) -> Iterator[Finding]:
        """``records`` is one round: the same period on each rank."""
        for record in records:
            totals = self._training[record['rank']]
            totals['steps'] += record['steps']
            totals['wait'] += record['seconds']['wait']
            for phase in ('data', 'compute', 'hooks'):
                totals[phase] += _net(record, phase)
            totals['compute'] -= record['warm_up']
            if record['validated']:
                yield from self._val_slowdown(record)
        yield from self._pauses(records[0])
        yield from self._host_bound(records[0])
        first = self._training[0]
        busy = first['data'] + first['compute'] + first['wait'] + first['hooks']
        if first['steps'] >= _LEAST_STEPS and busy >= _LEAST_SECONDS:
            yield from self._straggler()
            yield from self._starved()
            # Short periods add up, but a long healthy past must not hide a fault that starts late.
            if busy > 60:
                self._training.clear()

    def _straggler(self) -> Iterator[Finding]:
        if len(self._training) < 2:
            return
        for phase, doing in (('compute', 'computing'), ('hooks', 'in hooks')):
            *others, (slow, rank) = sorted((t[phase], rank) for rank, t in self._training.items())
            usual = median(seconds for seconds, _ in others)
            step = median(t['compute'] for r, t in self._training.items() if r != rank)
            steps = self._training[rank]['steps']
            if slow - usual > max(0.5 * step, _LEAST_SECONDS, 0.02 * steps):
                yield Finding(
                    'straggler',
                    rank,
                    f'Rank {rank} spends {slow / steps:.3f} s a step {doing} and the others '
                    f'{usual / steps:.3f} s, so they have waited {slow - usual:.1f} s for it. Look '
                    'for a throttled or shared GPU, larger batches, or code that only this rank runs.',
                )

    def _starved(self) -> Iterator[Finding]:
        starved = {
            rank: totals
            for rank, totals in self._training.items()
            if totals['data'] > max(0.5 * totals['compute'], _LEAST_SECONDS, 0.02 * totals['steps'])
        }
        if starved:
            rank = max(starved, key=lambda rank: starved[rank]['data'])
            data, compute = (starved[rank][p] / starved[rank]['steps'] for p in ('data', 'compute'))
            or_cache = ' or a larger cache.size' if self._has_cache else ''
            yield Finding(
                'data_starved',
                rank,
                f'Rank {rank} waits {data:.3f} s a step for data, against {compute:.3f} s of '
                f'computing ({len(starved)} of {len(self._training)} ranks are starved). Raise '
                f'num_workers, lighten the pipeline, or use a faster disk{or_cache}.',
            )

    def _host_bound(self, record: dict) -> Iterator[Finding]:
        """Of rank 0, since all ranks run the same model."""
        self._sampled += record.get('sampled', 0)
        self._bound += record.get('host_bound', 0)
        if self._sampled < _LEAST_SAMPLES:
            return
        if self._bound >= 0.8 * self._sampled:
            yield Finding(
                'host_bound',
                record['rank'],
                f'The GPU waits for Python: in {self._bound} of {self._sampled} sampled steps, it '
                'had done the backward pass as soon as that was launched. '
                + "Under runner_type = 'ResilientRunner', fast_step saves launches. "
                * (not self._has_fast_step)
                + 'A larger batch would take little longer, so use fewer GPUs with a larger '
                "batch_size. Leave each rank a CPU core beside its loader's workers.",
            )
        self._sampled = self._bound = 0

    def _val_slowdown(self, record: dict) -> Iterator[Finding]:
        rank = record['rank']
        for phase, (part, remedy) in _VAL_REMEDIES.items():
            now, latest = _net(record, phase), self._latest[rank, phase]
            latest.append(now)
            quickest = self._quickest[rank, phase] = min(
                now, self._quickest.get((rank, phase), now)
            )
            # Twice in a row, since one slow validation is an accident.
            lasting = len(latest) == 3 and latest[1] > 1.25 * quickest + _LEAST_SECONDS / 4
            if lasting and now > 1.5 * quickest + _LEAST_SECONDS / 2:
                yield Finding(
                    'val_slowdown',
                    rank,
                    f'Validation has slowed down in its {part}: from {quickest:.1f} s to '
                    f'{now:.1f} s on rank {rank}. {remedy}',
                )

    def _pauses(self, record: dict) -> Iterator[Finding]:
        """What rank 0 does alone, as a share of the time since it last did it."""
        remedies = dict(
            metric="Install hotcoco and put type='FastCocoMetric' in the place of CocoMetric, for "
            'the same figures. '
            'With another metric, validate less often or on fewer images, or raise score_thr.',
            checkpoint='Save less often, to a local disk, or with save_optimizer=False.',
        )
        for phase, doing in (('metric', 'Computing metrics'), ('checkpoint', 'Saving checkpoints')):
            self._since[phase] += sum(record['seconds'].values())
            if record['seconds'][phase]:
                seconds, period, self._since[phase] = _net(record, phase), self._since[phase], 0
                if record['steps'] and seconds > max(0.2 * period, _LEAST_SECONDS):
                    yield Finding(
                        f'slow_{phase}',
                        record['rank'],
                        f'{doing} took rank {record["rank"]} {seconds:.1f} s of the last '
                        f'{period:.1f} s, while training stood still. {remedies[phase]}',
                    )
