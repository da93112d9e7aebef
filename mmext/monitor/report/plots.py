"""The report's plots. Each draws on one set of axes, and says whether it had anything to draw."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mmext.core.sizes import GIB, MIB
from mmext.monitor.records.run_records import RunRecords

# With more ranks than this, only the highest gets a colour and a name.
_NAMED_RANKS = 8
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


PLOTS: dict[str, Callable[[Axes, RunRecords], bool]] = {
    'Device memory at the peak': device_parts,
    'Peak device memory in training': device_peaks,
    'Host memory': host_memory,
    'Cache hit rate': hit_rate,
    'Time by phase': phase_times,
    'Validation time': validation_times,
}
