"""One self-contained HTML page about a run."""

import base64
import io
import re
import time
from datetime import timedelta
from operator import itemgetter

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from mmext.core.sizes import format_size
from mmext.monitor.probes.batch import BatchInfo
from mmext.monitor.records.run_records import RunRecords

from .plots import CURVES, PLOTS, Plot, finish

_MOST_ROWS, _MOST_EVENTS = 12, 30
_FATAL = ('oom', 'hang', 'uneven', 'unused')


def render(run: RunRecords) -> str:
    # The heading names the work folder, so the paths within it need not.
    work_dir = re.compile(f'(?<![^ ]){re.escape(str(run.log_dir.absolute().parent))}/')
    templates = Environment(loader=PackageLoader(__package__, ''), autoescape=True)
    templates.filters['relative'] = lambda text: work_dir.sub('', str(text))
    events = run.timeline()
    return templates.get_template('page.html').render(
        log_dir=run.log_dir,
        state=_state(run),
        goodput=_goodput(run),
        curves={title: _plot(plot, run) for title, plot in CURVES.items()},
        attempt=run.attempts[-1] if run.attempts else None,
        events=_costliest(events, run.findings),
        event_count=len(events),
        total_cost=_duration(sum(event['seconds'] for event in events)),
        findings=_by_kind(run.findings),
        plots={title: _plot(plot, run) for title, plot in PLOTS.items()},
        peaks=list(map(_peak_row, run.peaks()[:_MOST_ROWS])),
    )


def _state(run: RunRecords) -> str:
    channels = (run.device, run.host, run.periods)
    latest = [own[-1] for channel in channels for own in channel.values()] + run.findings
    latest += [attempt.last for attempt in run.attempts[-1:]]
    if not latest:
        return 'no whole record yet'
    ranks = len({record['rank'] for record in latest})
    step = max(record.get('step', 0) for record in latest)
    return f'{ranks} ranks, step {step:,}, last record {_clock(max(r["time"] for r in latest))}'


def _goodput(run: RunRecords) -> tuple[str, str] | None:
    """The share, and the rest of its sentence."""
    if not (seconds := run.goodput()) or not seconds['running']:
        return None
    kept, running, wall = itemgetter('kept', 'running', 'wall')(seconds)
    rest = (
        f'of the wall time went into steps that were kept: {_duration(kept)} of {_duration(wall)}.'
    )
    if len(run.attempts) > 1:
        rest += (
            f' Without the time between its {len(run.attempts)} runs, that is {kept / running:.0%}.'
        )
    return f'{kept / wall:.0%}', rest


def _costliest(events: list[dict], findings: list[dict]) -> list[tuple]:
    gists = {  # A sample's error is long, and its finding has all of it.
        one['message']: f'{one["files"][0]} cannot be loaded, so another sample takes its place.'
        for one in findings
        if one['kind'] == 'bad_sample'
    }
    costliest = sorted(events, key=itemgetter('seconds'))[-_MOST_EVENTS:]
    return [
        (
            _clock(e['time']),
            e['kind'],
            e['step'],
            _duration(e['seconds']),
            gists.get(m := e['message'], m),
        )
        for e in sorted(costliest, key=itemgetter('time'))
    ]


def _clock(seconds: float) -> str:
    return time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(seconds))


def _duration(seconds: float) -> str:
    return f'{seconds:.2f} s' if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _by_kind(findings: list[dict]) -> list[tuple[str, list[dict]]]:
    """What ended the run comes first."""
    by_kind: dict[str, list[dict]] = {}
    for finding in findings:
        by_kind.setdefault(finding['kind'], []).append(finding)
    kinds = sorted(by_kind, key=lambda kind: kind == 'oom_recovered' or not kind.startswith(_FATAL))
    return [(kind, by_kind[kind]) for kind in kinds]


def _plot(plot: Plot, run: RunRecords) -> str | None:
    """As a PNG in base 64. None if there is nothing to draw."""
    figure = Figure((7, 3), layout='constrained')
    axes = figure.subplots()
    if not plot(axes, run):
        return None
    finish(axes)
    picture = io.BytesIO()
    figure.savefig(picture, format='png', dpi=130)
    return base64.b64encode(picture.getvalue()).decode()


def _peak_row(record: dict) -> tuple:
    batch = BatchInfo(**record['batch'])
    peak = format_size(record['peak']) if 'peak' in record else 'no GPU'
    files = ', '.join(batch.files[:4]) + (', ...' if len(batch.files) > 4 else '')
    return record['rank'], record['mode'], record['step'], peak, batch, files
