"""The report's plots. Each draws on one set of axes, and says whether it had anything to draw."""

from collections import defaultdict
from collections.abc import Callable
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mmext.core.sizes import GIB, MIB
from mmext.monitor.records.run_records import RunRecords

# With more ranks than this, only the highest gets a colour and a name.
_NAMED_RANKS = 8
_MOST_SCORES = 3
Plot = Callable[[Axes, RunRecords], bool]
_PHASE_COLOURS = dict(
    compute='#4c78a8',
    data='#e45756',
    wait='#f2cf5b',
    workers='#ff9da6',
    val_step='#54a24b',
    val_data='#88d27a',
    metric='#b279a2',
    checkpoint='#9e765f',
    hooks='#72b7b2',
    other='#bab0ac',
)


def _lines(
    axes: Axes, series: dict[int, list[dict]], value: Callable[[dict], float], unit: str
) -> bool:
    series = {rank: own for rank, own in series.items() if own}
    if not series:
        return False
    highest = max(series, key=lambda rank: max(map(value, series[rank])))
    for rank, own in series.items():
        named = len(series) <= _NAMED_RANKS or rank == highest
        look = (
            dict(label=f'rank {rank}', zorder=3) if named else dict(color='silver', linewidth=0.6)
        )
        axes.plot(
            [r['step'] for r in own],
            list(map(value, own)),
            marker='.' if len(own) < 30 else '',
            **look,
        )
    axes.set(xlabel='step', ylabel=unit)
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    return True


def _stacks(axes: Axes, places: list[int], layers: dict[str, list[float]], **labels: str) -> bool:
    bottom = np.zeros(len(places))
    width = 0.8 * min(np.diff(sorted(set(places))), default=1)
    for name, heights in layers.items():
        if any(heights):
            axes.bar(places, heights, width, bottom, label=name, color=_PHASE_COLOURS.get(name))
            bottom += heights
    axes.set(**labels)
    if len(places) <= 12:
        axes.set_xticks(places)
    return bool(bottom.any())


def _mark_faults(axes: Axes, run: RunRecords) -> None:
    steps = defaultdict(set)
    for event in run.timeline():
        steps[event['kind']].add(event['step'])
    for finding in run.findings:
        if finding['kind'] == 'validation_failed':
            steps[finding['kind']].add(finding['step'])
    kinds = [kind for kind in steps if kind not in ('resumed', 'restarted')]
    for row, (kind, marker) in enumerate(zip(kinds, cycle('vxos^D+'), strict=False)):
        # A row of marks for each kind, along the top, so that none hides another.
        heights = [0.97 - 0.05 * row] * len(steps[kind])
        look = dict(marker=marker, color='#e45756', linestyle='', fillstyle='none', label=kind)
        axes.plot(list(steps[kind]), heights, transform=axes.get_xaxis_transform(), **look)


def losses(axes: Axes, run: RunRecords) -> bool:
    if not (kept := [record for record in run.curve if 'loss' in record]):
        return False
    values = np.array([record['loss'] for record in kept])
    axes.plot([record['step'] for record in kept], values, label='kept', zorder=3)
    if values.min() > 0 and values.max() > 20 * values.min():
        axes.set_yscale('log')
    axes.margins(y=0.2)
    axes.set(xlabel='step', ylim=axes.get_ylim())  # A divergence may leave the picture.
    for number, stretch in enumerate(run.undone):
        points = [(record['step'], record['loss']) for record in stretch if 'loss' in record]
        label = None if number else 'undone'
        axes.plot(*zip(*points, strict=True), color='silver', linewidth=0.8, label=label)
    _mark_faults(axes, run)
    return True


def scores(axes: Axes, run: RunRecords) -> bool:
    by_step = {record['step']: record['scores'] for record in run.curve if 'scores' in record}
    # COCO gives -1 for a size of which there is no object.
    names = dict.fromkeys(name for each in by_step.values() for name in each if each[name] != -1)
    for name in list(names)[:_MOST_SCORES]:
        steps = [step for step in by_step if name in by_step[step]]
        label = name.replace('$', r'\$')  # Or matplotlib would read it as a formula.
        axes.plot(steps, [by_step[step][name] for step in steps], marker='.', label=label)
    if names:
        axes.margins(y=0.2)
        axes.set(xlabel='step')
        _mark_faults(axes, run)
    return bool(names)


def device_parts(axes: Axes, run: RunRecords) -> bool:
    peaks = {record['rank']: record for record in reversed(run.peaks())}
    unit, name = (
        (GIB, 'GiB')
        if any('peak' in r for r in peaks.values())
        else (MIB, 'MiB (no GPU: the model alone)')
    )
    copies = [part for part in ('buckets', 'ema') if any(part in r for r in peaks.values())]
    parts = ('parameters', 'gradients', 'optimizer', *copies, 'activations')
    layers = {part: [r.get(part, 0) / unit for r in peaks.values()] for part in parts}
    layers['reserved beyond the peak'] = [
        max(0, r.get('reserved', 0) - r.get('peak', 0)) / unit for r in peaks.values()
    ]
    layers['other processes'] = [r.get('outside', 0) / unit for r in peaks.values()]
    return _stacks(axes, list(peaks), layers, xlabel='rank', ylabel=name)


def device_peaks(axes: Axes, run: RunRecords) -> bool:
    series = {
        k: [r for r in own if 'peak' in r and r['mode'] == 'train'] for k, own in run.device.items()
    }
    return _lines(axes, series, lambda record: record['peak'] / GIB, 'GiB')


def host_memory(axes: Axes, run: RunRecords) -> bool:
    return _lines(axes, run.host, lambda record: record['pss'] / GIB, 'GiB, with workers')


def hit_rate(axes: Axes, run: RunRecords) -> bool:
    series: dict[int, list[dict]] = {}
    for rank, own in run.host.items():
        hits = misses = 0
        for record in filter(lambda record: record['cache'], own):
            new_hits, new_misses = (
                record['cache']['hits'] - hits,
                record['cache']['misses'] - misses,
            )
            hits, misses = hits + new_hits, misses + new_misses
            if new_hits + new_misses:
                point = dict(step=record['step'], rate=100 * new_hits / (new_hits + new_misses))
                series.setdefault(rank, []).append(point)
    return _lines(axes, series, lambda point: point['rate'], "% of blocks, on the rank's machine")


def phase_times(axes: Axes, run: RunRecords) -> bool:
    phases = run.phases()
    layers = {phase: [own[phase] for own in phases.values()] for phase in _PHASE_COLOURS}
    return _stacks(axes, list(phases), layers, xlabel='rank', ylabel='seconds')


def validation_times(axes: Axes, run: RunRecords) -> bool:
    periods = [period for period in next(iter(run.periods.values()), []) if period['validated']]
    periods = periods[:: 1 + len(periods) // 100]
    by = 'epoch' if len({period['epoch'] for period in periods}) == len(periods) else 'step'
    layers = {
        p: [period['seconds'][p] for period in periods] for p in ('val_step', 'val_data', 'metric')
    }
    return _stacks(
        axes,
        [period[by] for period in periods],
        layers,
        xlabel=by,
        ylabel='seconds, on the first rank',
    )


def finish(axes: Axes) -> None:
    if len(axes.get_xticks()) > 12 or axes.lines:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[['top', 'right']].set_visible(False)
    axes.legend(loc='upper left', bbox_to_anchor=(1, 1), frameon=False, fontsize=9)


CURVES: dict[str, Plot] = {'Loss': losses, 'Scores': scores}  # Of the whole job.
PLOTS: dict[str, Plot] = {
    'Device memory at the peak': device_parts,
    'Peak device memory in training': device_peaks,
    'Host memory': host_memory,
    'Cache hit rate': hit_rate,
    'Time by phase': phase_times,
    'Validation time': validation_times,
}
