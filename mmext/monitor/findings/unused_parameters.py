"""Words DDP's error about parameters that got no gradient."""

from .finding import Finding

_NAMED = 6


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
