"""One self-contained HTML page about a run."""

import base64
import io
import re
import time
from collections.abc import Sequence
from datetime import timedelta
from html import escape

from matplotlib.figure import Figure

from mmext.core.sizes import format_size
from mmext.monitor.probes.batch import BatchInfo
from mmext.monitor.records.history import Attempt
from mmext.monitor.records.run_records import RunRecords

from .plots import PLOTS, finish

_MOST_ROWS, _MOST_EVENTS = 12, 30
_MOST_LINES = 16  # Longer details are folded.
_FATAL = ('oom', 'hang', 'uneven', 'unused')
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1180px; margin: 1.5em auto; padding: 0 1em;
       color: #222; background: #fff; }
h1 { margin-bottom: 0; } h2 { margin: 1.2em 0 .4em; font-size: 1.15em; }
.quiet { color: #666; overflow-wrap: anywhere; }
.finding { border-left: 4px solid #e45756; background: #fdf3f2; padding: .5em .8em; margin: .5em 0;
           overflow-wrap: anywhere; }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(480px, 100%), 1fr));
         gap: 0 2em; }
img { width: 100%; } pre { overflow-x: auto; font-size: 12px; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; padding: .25em .8em .25em 0; border-bottom: 1px solid #ddd;
         vertical-align: top; white-space: nowrap; }
td:last-child { white-space: normal; overflow-wrap: anywhere; }
"""


def render(run: RunRecords) -> str:
    channels = (run.device, run.host, run.periods)
    latest = [own[-1] for channel in channels for own in channel.values()] + run.findings
    latest += [attempt.last for attempt in run.attempts[-1:]]
    ranks = len({record['rank'] for record in latest})
    step = max((record.get('step', 0) for record in latest), default=0)
    when = _clock(max((record['time'] for record in latest), default=0))
    state = f'{ranks} ranks, step {step:,}, last record {when}'
    parts = [_timeline(run.timeline()), f'<h2>Findings</h2>{_findings(run.findings)}']
    has_finished = bool(run.attempts) and run.attempts[-1].status == 'finished'
    # Of a run that has not finished, the reader first wants to know why.
    story = '\n'.join(parts if has_finished else parts[::-1])
    # The heading names the work folder, so the paths within it need not.
    story = re.sub(f'(?<=[ >]){re.escape(escape(str(run.log_dir.absolute().parent)))}/', '', story)
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>mmext: {escape(run.log_dir.name)}</title><style>{_STYLE}</style></head><body>
<h1>Run {escape(run.log_dir.name)}</h1>
<p class="quiet">{escape(str(run.log_dir.parent))}: {state if latest else 'no whole record yet'}</p>
{_status(run.attempts[-1]) if run.attempts else ''}
{story}
<div class="plots">{''.join(_plot(title, run) for title in PLOTS)}</div>
{_peaks(run.peaks())}
</body></html>
"""


def _status(run: Attempt) -> str:
    text = f'<h2>Status: {escape(run.status)}</h2><p>The run {escape(run.ending)}.</p>'
    if run.error and 'traceback' in run.error:
        lines = f'<pre>{escape(run.error["traceback"])}</pre>'
        text += f'<details><summary>The whole error</summary>{lines}</details>'
    return text


def _timeline(events: list[dict]) -> str:
    if not events:
        return ''
    costliest = sorted(events, key=lambda event: event['seconds'])[-_MOST_EVENTS:]
    rows = [
        (_clock(e['time']), e['kind'], e['step'], _duration(e['seconds']), _gist(e))
        for e in sorted(costliest, key=lambda event: event['time'])
    ]
    total = f'They cost {_duration(sum(event["seconds"] for event in events))} in all.'
    if len(events) > len(rows):
        total += f' These are the {len(rows)} costliest of {len(events):,}.'
    table = _table(('when', 'what', 'step', 'cost', ''), rows)
    return f'<h2>Stops, restarts, skips and retries</h2><p>{total}</p>{table}'


def _gist(event: dict) -> str:
    """A sample's error is long, and its finding has all of it."""
    message = event['message']
    return (
        message.partition('its place: ')[0] + 'its place.' if 'its place: ' in message else message
    )


def _clock(seconds: float) -> str:
    return time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(seconds))


def _duration(seconds: float) -> str:
    return f'{seconds:.2f} s' if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [''.join(f'<th>{name}</th>' for name in header)]
    lines += [''.join(f'<td>{escape(str(cell))}</td>' for cell in row) for row in rows]
    return f'<table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table>'


def _findings(findings: list[dict]) -> str:
    by_kind: dict[str, list[dict]] = {}
    for finding in findings:
        by_kind.setdefault(finding['kind'], []).append(finding)
    blocks = []
    # What ended the run comes first, and what many ranks share is shown once.
    for kind in sorted(
        by_kind, key=lambda kind: kind == 'oom_recovered' or not kind.startswith(_FATAL)
    ):
        first, *more = map(_finding, by_kind[kind])
        if more:
            first += (
                f'<details><summary>{len(more)} more like it</summary>{"<hr>".join(more)}</details>'
            )
        blocks.append(f'<div class="finding"><b>{escape(kind)}</b>, {first}</div>')
    return '\n'.join(blocks) or '<p>None.</p>'


def _finding(finding: dict) -> str:
    details = f'<pre>{escape(finding["details"])}</pre>' if finding['details'] else ''
    if details.count('\n') > _MOST_LINES:
        details = f'<details><summary>Details</summary>{details}</details>'
    return f'rank {escape(str(finding["rank"]))}: {escape(finding["message"])}{details}'


def _plot(title: str, run: RunRecords) -> str:
    figure = Figure((7, 3), layout='constrained')
    axes = figure.subplots()
    if not PLOTS[title](axes, run):
        return ''
    finish(axes)
    picture = io.BytesIO()
    figure.savefig(picture, format='png', dpi=130)
    source = f'data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}'
    return f'<section><h2>{title}</h2><img alt="{title}" src="{source}"></section>'


def _peaks(peaks: list[dict]) -> str:
    if not peaks:
        return ''
    rows = []
    for record in peaks[:_MOST_ROWS]:
        batch = BatchInfo(**record['batch'])
        peak = format_size(record['peak']) if 'peak' in record else 'no GPU'
        files = ', '.join(batch.files[:4]) + (', ...' if len(batch.files) > 4 else '')
        rows.append((record['rank'], record['mode'], record['step'], peak, batch, files))
    table = _table(('rank', 'mode', 'by step', 'peak', 'batch', 'files'), rows)
    return f'<h2>The batches behind the peaks</h2>{table}'
