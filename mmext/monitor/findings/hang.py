"""Who holds up whom, as a pure function of what each rank last said."""

from collections import Counter

from mmext.core.log import text_table
from mmext.monitor.probes.heartbeat import RankState
from mmext.monitor.probes.timeline import MOST_CALLS

from .finding import Finding

_DOING = dict(
    data='waited for data',
    workers='waited for its workers to start',
    compute='been computing',
    val_data='waited for validation data',
    val_step='been in a validation step',
    metric='been computing metrics',
    checkpoint='been saving a checkpoint',
    hooks='been in a hook',
    other='been between phases',
)
# Rank 0 works alone in these phases, and they may rightly take long.
_ALONE = ('metric', 'checkpoint')


def diagnose(
    states: list[RankState], store_lost: bool = False, group_timeout: float | None = None
) -> Finding:
    """A finding of kind ``hang``, or ``long_wait`` for work that is known to be slow."""
    first = states[0]
    # Without the store every rank seems silent, but only its host, rank 0, is known to be in trouble.
    silent = [state for state in (states[:1] if store_lost else states) if state.silent]
    silent = [state for state in states if state.fate] or silent
    # Rank 0 may be silent and yet healthy: a metric in C can hold the interpreter's lock, which
    # stops rank 0's heartbeat thread.
    busy_alone = first.phase in _ALONE and not (first.waiting_in or first.fate or first.finished)
    behind = _behind(states)
    limit = (
        f' But the process group ends the job once a rank has waited {group_timeout:.0f} s: if this '
        'may take that long, raise timeout in env_cfg.dist_cfg.'
        if group_timeout
        else ''
    )
    if busy_alone and all(state is first for state in silent) and first in (behind or states):
        sentence = f'rank 0 has {_activity(first)}{_others(states, first)}. This is not a hang.'
        return Finding('long_wait', 0, sentence + limit)

    if not silent and (skipping := [state for state in states if state.skipping]):
        sentence = (
            f'rank {skipping[0].rank} has spent {skipping[0].stalled:.0f} s loading the batches '
            'before its checkpoint. ResumableIterBasedTrainLoop resumes at once.'
        )
        return Finding('long_wait', skipping[0].rank, sentence + limit.replace(' But the', ' The'))

    if not silent and (waiting := [state for state in states if state.storage]):
        sentence = (
            f'rank {waiting[0].rank} waits for its storage{_others(states, waiting[0])}. This is '
            f'not a hang, and ends at resilience.storage_timeout. {waiting[0].storage}'
        )
        return Finding('long_wait', waiting[0].rank, sentence)

    active = [state for state in states if not state.finished]
    working = [state for state in active if not state.waiting_in]
    outside_steps = [state for state in working if state.phase != 'compute']
    if silent:
        culprit = silent[0]
        what = (
            f'is {culprit.fate or "stopped, dead or cut off"}: it has not answered for '
            f'{culprit.silent:.0f} s, and was last seen at step {culprit.step} ({culprit.phase})'
        )
    elif store_lost:
        return Finding(
            'hang', 0, "the job's store does not answer: the launcher of rank 0 is stopped or dead."
        )
    elif (blamed := _blame_by_count(states, behind)) is not None:
        culprit, what = blamed
    elif len(active) < len(states) and not working:
        culprit = next(state for state in states if state.finished)
        what = _finished_early(culprit)
    elif outside_steps or len(working) == 1:
        culprit = max(outside_steps or working, key=lambda state: state.stalled)
        what = f'has {_activity(culprit)}'
    else:
        culprit, what = _odd_one_out(working or active)
    return Finding('hang', culprit.rank, f'rank {culprit.rank} {what}{_others(states, culprit)}.')


def _behind(states: list[RankState]) -> list[RankState]:
    """On GPUs, the ranks that have issued the fewest collectives, unless all have as many."""
    counts = {state.issued for state in states if state.issued is not None}
    return [state for state in states if state.issued == min(counts)] if len(counts) > 1 else []


def _blame_by_count(
    states: list[RankState], behind: list[RankState]
) -> tuple[RankState, str] | None:
    last_calls = {(number, name) for state in states for number, name in state.calls[-1:]}
    for state in sorted(states, key=lambda state: -state.stage):
        for number, name in last_calls:
            if _has_left_out(state, number, name):
                return state, f'has run ahead at step {state.step}, and skipped a call of {name}'
    if not (stuck := [state for state in behind if not state.waiting_in]):
        return None
    stacks = Counter(tuple(state.stack) for state in states)
    culprit = min(stuck, key=lambda state: (state.phase == 'compute', stacks[tuple(state.stack)]))
    if culprit.finished:
        return culprit, _finished_early(culprit)
    counts = f'{culprit.issued} collectives of {max(state.issued or 0 for state in states)}'
    return culprit, f'has {_activity(culprit)}, and has issued {counts}'


def _has_left_out(state: RankState, number: int, name: str) -> bool:
    """Whether the rank has issued another collective where some rank has made that call."""
    if (state.issued or 0) <= number or state.waiting_in == name:
        return False
    remembers = len(state.calls) < MOST_CALLS or state.calls[0][0] <= number
    return remembers and (number, name) not in map(tuple, state.calls)


def _finished_early(state: RankState) -> str:
    return f'has finished after step {state.step}, so it skipped a step or a collective'


def _odd_one_out(states: list[RankState]) -> tuple[RankState, str]:
    def progress(state: RankState) -> tuple[int, bool]:
        return state.stage, state.waiting_in == 'backward'

    ahead = max(states, key=progress)
    if ahead.waiting_in and progress(ahead) > min(map(progress, states)):
        return ahead, (
            f'has run ahead to {ahead.waiting_in} at step {ahead.step}, so it skipped a collective'
        )
    stacks = Counter(tuple(state.stack) for state in states)
    odd = min(states, key=lambda state: (state.stage, state.waits, stacks[tuple(state.stack)]))
    return odd, f'has {_activity(odd)} (compare the stacks)'


def _activity(state: RankState) -> str:
    doing = f'waited in {state.waiting_in}' if state.waiting_in else _DOING[state.phase]
    return f'{doing} at step {state.step} for {state.stalled:.0f} s'


def _others(states: list[RankState], culprit: RankState) -> str:
    places: dict[str, list[int]] = {}
    for state in states:
        if state is culprit or state.finished:
            continue
        if state.waiting_in or state.phase == 'compute':
            places.setdefault(state.waiting_in or 'the step', []).append(state.rank)
        elif culprit.issued is not None and (state.issued or 0) > culprit.issued:
            places.setdefault(f'the phase {state.phase}', []).append(state.rank)
    return ''.join(
        f'; rank {ranks[0]} waits for it in {place}'
        if len(ranks) == 1
        else f'; {len(ranks)} ranks wait for it in {place}'
        for place, ranks in places.items()
    )


def describe(states: list[RankState]) -> str:
    """A row for each rank, and then each distinct stack once."""
    stacks = list(dict.fromkeys(tuple(state.stack) for state in states))
    rows = [
        [
            state.rank,
            'finished' if state.finished else state.phase,
            state.waiting_in or '-',
            state.epoch,
            state.step,
            f'{state.stalled:.0f} s',
            f'{state.silent:.0f} s ago' if state.silent else 'now',
            stacks.index(tuple(state.stack)) + 1,
        ]
        for state in states
    ]
    header = ['rank', 'phase', 'waits in', 'epoch', 'step', 'stalled', 'as of', 'stack']
    lines = [text_table(header, rows)]
    for number, stack in enumerate(stacks, 1):
        lines += [f'  stack {number}, innermost last:', *(f'    {frame}' for frame in stack)]
    return '\n'.join(lines)
