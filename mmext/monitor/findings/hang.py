"""Who holds up whom, as a pure function of what each rank last said."""

from collections import Counter
from dataclasses import dataclass, field

from mmext.core.tables import text_table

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


@dataclass
class RankState:
    rank: int
    phase: str = 'other'
    waiting_in: str | None = None
    stage: int = 0
    waits: int = 0
    skipping: bool = False
    epoch: int = 0
    step: int = 0
    stalled: float = 0.0  # Seconds without progress.
    stack: list[str] = field(default_factory=list)
    finished: bool = False
    aborting: bool = False
    host: str = ''
    pid: int = 0
    silent: float = 0.0  # Set by the reader: seconds without a sign of life, if that is too long.
    fate: str = ''  # Set by a reader on the same machine: 'stopped' or 'dead'.


def diagnose(states: list[RankState], store_lost: bool = False) -> Finding:
    """A finding of kind ``hang``, or ``long_wait`` for work that is known to be slow."""
    first = states[0]
    # Without the store every rank seems silent, but only its host, rank 0, is known to be in trouble.
    silent = [state for state in (states[:1] if store_lost else states) if state.silent]
    silent = [state for state in states if state.fate] or silent
    # Rank 0 may be silent and yet healthy: a metric in C can hold the interpreter's lock, which
    # stops rank 0's heartbeat thread.
    busy_alone = first.phase in _ALONE and not (first.waiting_in or first.fate or first.finished)
    if busy_alone and all(state is first for state in silent):
        sentence = f'rank 0 has {_activity(first)}{_others(states, first)}. This is not a hang.'
        return Finding('long_wait', 0, sentence)

    if not silent and (skipping := [state for state in states if state.skipping]):
        sentence = (
            f'rank {skipping[0].rank} has spent {skipping[0].stalled:.0f} s loading the batches '
            'before its checkpoint. ResumableIterBasedTrainLoop resumes at once.'
        )
        return Finding('long_wait', skipping[0].rank, sentence)

    active = [state for state in states if not state.finished]
    working = [state for state in active if not state.waiting_in]
    # On a GPU, a rank that waits for the others looks as if it were computing.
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
    elif len(active) < len(states) and not working:
        culprit = next(state for state in states if state.finished)
        what = f'has finished after step {culprit.step}, so it skipped a step or a collective'
    elif outside_steps or len(working) == 1:
        culprit = max(outside_steps or working, key=lambda state: state.stalled)
        what = f'has {_activity(culprit)}'
    else:
        culprit, what = _odd_one_out(working or active)
    return Finding('hang', culprit.rank, f'rank {culprit.rank} {what}{_others(states, culprit)}.')


def _odd_one_out(states: list[RankState]) -> tuple[RankState, str]:
    def progress(state: RankState) -> tuple[int, bool]:
        return state.stage, state.waiting_in == 'backward'

    ahead = max(states, key=progress)
    if ahead.waiting_in and progress(ahead) > min(map(progress, states)):
        return ahead, (
            f'has run ahead to {ahead.waiting_in} at step {ahead.step}, so it skipped a collective'
        )
    # On GPUs a collective returns before it is done, so no rank is seen waiting in it. The others
    # then wait for the rank that has issued the fewest.
    stacks = Counter(tuple(state.stack) for state in states)
    odd = min(states, key=lambda state: (state.stage, state.waits, stacks[tuple(state.stack)]))
    return odd, f'has {_activity(odd)} (compare the stacks)'


def _activity(state: RankState) -> str:
    doing = f'waited in {state.waiting_in}' if state.waiting_in else _DOING[state.phase]
    return f'{doing} at step {state.step} for {state.stalled:.0f} s'


def _others(states: list[RankState], culprit: RankState) -> str:
    places: dict[str, list[int]] = {}
    for state in states:
        if (
            state is not culprit
            and not state.finished
            and (state.waiting_in or state.phase == 'compute')
        ):
            places.setdefault(state.waiting_in or 'the step', []).append(state.rank)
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
