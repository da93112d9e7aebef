"""The words for a step with a number that is not finite, a parameter without a gradient, or a wait."""

import math
from typing import NamedTuple

from mmext.core.storage import Outage

from .finding import Finding

_NAMED = 6


class CheckedNumbers(NamedTuple):
    """One rank's numbers. The last two are sums over the model."""

    loss: float
    gradients: float
    variances: float


def explain_non_finite(
    rank: int,
    step: int,
    own: CheckedNumbers,
    terms: dict[str, float],
    files: list[str],
    skips: bool,
    error: str | None = None,
) -> tuple[Finding, str]:
    """The finding, and its details. ``error`` is what the model has raised."""
    if error:
        what = f'a number that is not finite has led to {" ".join(error.split()).rstrip(".")}'
    elif not math.isfinite(own.loss):
        # MMEngine adds up the terms with 'loss' in their names, and calls the sum 'loss'.
        parts = {name: value for name, value in terms.items() if 'loss' in name and name != 'loss'}
        spoilt = [f'{name} is {value}' for name, value in parts.items() if not math.isfinite(value)]
        what = ', '.join(spoilt) or f'loss is {own.loss}'
    elif not math.isfinite(own.variances):
        what = "the loss is finite, but BatchNorm's running variance is not"
    else:
        what = 'the loss is finite, but its gradient is not'
    message = (
        f'In step {step} on rank {rank}, {what}. '
        f'{"All ranks skip the step" if skips else "The job ends"}. If the same files recur, check '
        'their pixels and boxes. If not, lower the learning rate or set clip_grad.'
    )
    details = (
        f'  files: {", ".join(files) or "the batch names none"}\n'
        f'  terms: {", ".join(f"{name} {value:.4g}" for name, value in terms.items())}'
    )
    return Finding('non_finite', rank, message), details


def explain_unused(rank: int, names: list[str]) -> tuple[Finding, str]:
    """The finding, and its details."""
    more = f' and {len(names) - _NAMED} more' if len(names) > _NAMED else ''
    message = (
        f'On rank {rank} the loss did not depend on {", ".join(names[:_NAMED])}{more}, and DDP '
        'needs a gradient for every parameter. If they are never used, set requires_grad=False, or '
        'remove them and start anew. If only some batches use them, set find_unused_parameters = '
        'True in the config, or in its model_wrapper_cfg if it has one.'
    )
    return Finding('unused_parameters', rank, message), '\n'.join(f'  {name}' for name in names)


def explain_outage(rank: int, outage: Outage) -> Finding:
    message = (
        f'Rank {rank} has waited {outage.ended - outage.began:.1f} s for {outage.path} '
        f'({outage.error}). Nothing was lost or replaced.'
    )
    return Finding('storage_outage', rank, message)
