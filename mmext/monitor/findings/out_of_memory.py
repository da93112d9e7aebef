"""The words for a step that ran out of memory, whether it was recovered or not."""

from typing import NamedTuple

from mmext.core.sizes import format_size

from .finding import Finding
from .oom_causes import Evidence, find_cause

_MOST_FILES = 8
_OFTEN = 3  # From this many recoveries on, a finding says what to change.


class Recovery(NamedTuple):
    evidence: Evidence
    step: int  # Of training. For validation, the one that it follows.
    seconds: float  # Beyond a usual step's.
    number: int  # Among this rank's recoveries in that mode.


def explain_recoveries(rank: int, recoveries: list[Recovery]) -> tuple[Finding, str, list[str]]:
    """One finding for one or more of a mode, with its details and its files."""
    evidence, step, _, number = recoveries[-1]
    mode, cause = evidence.mode, find_cause(evidence)
    if mode == 'train':
        where = f'train step {step}'
        how = 'with the activations off the device, for the same gradients'
    else:
        where = f'a {mode} step'
        how = 'after freeing cached memory' if evidence.batch.size == 1 else 'one image at a time'
    if len(recoveries) > 1:
        where += f' and {len(recoveries) - 1} before it'
    message = (
        f'Rank {rank} ran out of memory in {where}, and did the work again {how}. That cost '
        f'{sum(recovery.seconds for recovery in recoveries):.1f} s. {cause.evidence}'
    )
    if number >= _OFTEN:
        message += f' This has happened {number} times now. {cause.remedy}'
    files = list(dict.fromkeys(file for r in recoveries for file in r.evidence.batch.files))
    details = f'  cause: {cause.name}\n{describe_evidence(evidence, files)}'
    return Finding('oom_recovered', rank, message), details, files


def describe_evidence(evidence: Evidence, files: list[str]) -> str:
    memory, parts = evidence.memory, dict(evidence.model)
    lines = [f'batch: {evidence.batch}', f'usual: {evidence.usual or "not known yet"}']
    if files:
        more = ', ...' if len(files) > _MOST_FILES else ''
        lines.append(f'files: {", ".join(files[:_MOST_FILES])}{more}')
    if memory:
        parts['activations and the rest'] = max(0, memory.allocated - sum(parts.values()))
    lines.append(f'held: {", ".join(f"{name} {format_size(n)}" for name, n in parts.items())}')
    if memory:
        lines.append(
            f'device: {format_size(memory.total)} in all, {format_size(memory.free)} free, '
            f'{format_size(memory.reserved - memory.allocated)} reserved but unused, '
            f'{format_size(memory.outside)} other processes and contexts, {memory.retries} retries'
        )
    if evidence.requested:
        lines.append(f'asked for: {format_size(evidence.requested)} more')
    return '\n'.join(f'  {line}' for line in lines)
