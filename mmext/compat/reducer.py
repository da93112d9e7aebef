"""What happens inside DistributedDataParallel's backward pass."""

import re
from collections.abc import Callable

import torch
from torch.nn.parallel import DistributedDataParallel

_UNUSED = re.compile(r'Parameter indices which did not receive grad for rank \d+:([\d ]+)')


def averages_gradients(model: torch.nn.Module) -> bool:
    """MMSeparateDistributedDataParallel derives from DDP, but leaves that to its submodules."""
    return isinstance(model, DistributedDataParallel) and 'reducer' in vars(model)


def will_average(model: DistributedDataParallel) -> bool:
    """False if the last forward pass ran under ``no_sync``, as those of an accumulation do."""
    return model.require_forward_param_sync


def before_averaging(loss: torch.Tensor, look: Callable[[], object]) -> None:
    """Call ``look`` in the loss's backward pass, when ``.grad`` has this rank's own gradients.

    DDP copies the averages back in a callback that it queues later, and so runs later. ``look``
    must not refer to the loss, or the step's graph would never be freed.
    """
    loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(look))


def check_all_averaged(model: DistributedDataParallel) -> None:
    """Raise the error about unused parameters now, which DDP would raise in the next step."""
    model._check_reducer_finalized()


def unused_parameters(model: torch.nn.Module, error: BaseException) -> list[str]:
    """The names of those that DDP's error gives by number. Empty for any other error."""
    if not (averages_gradients(model) and (match := _UNUSED.search(str(error)))):
        return []
    names = [
        name
        for name, parameter in model.module.named_parameters()
        if parameter.requires_grad and name not in model.parameters_to_ignore
    ]
    numbers = set(map(int, match[1].split()))
    return [name for number, name in enumerate(names) if number in numbers]
