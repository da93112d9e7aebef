"""Words a step in which a number was not finite."""

import math
from typing import NamedTuple

from .finding import Finding


class Checked(NamedTuple):
    """One rank's numbers. The last two are sums over the model."""

    loss: float
    gradients: float
    variances: float


def explain_non_finite(
    rank: int, step: int, own: Checked, terms: dict[str, float], files: list[str], skips: bool
) -> tuple[Finding, str]:
    """The finding, and its details."""
    if not math.isfinite(own.loss):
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
