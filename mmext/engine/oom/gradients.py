"""Lets a repeated backward pass add only the gradients that the failed one had not added yet."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import count
from typing import NoReturn

import torch

from mmext.compat.patches import Patches
from mmext.compat.torch_internals import versions
from mmext.core.errors import CannotRepeat


class GradientRecord:
    """Notes each time that autograd adds to a parameter's ``grad``."""

    def __init__(self, patches: Patches, parameters: Iterable[torch.Tensor]) -> None:
        self.arrivals: list[torch.Tensor] = []
        self._followed = {parameter for parameter in parameters if parameter.requires_grad}
        for parameter in self._followed:
            hook = parameter.register_post_accumulate_grad_hook(self.arrivals.append)
            patches.callback(hook.remove)

    def follows_all(self, model: torch.nn.Module) -> bool:
        return all(p in self._followed for p in model.parameters() if p.requires_grad)

    def set_aside(self, patches: Patches, model: torch.nn.Module) -> None:
        """Give the model a twin in place of each parameter that has its gradient.

        The repeat then runs the same kernels and collectives in the same order, also under
        reentrant checkpointing, while DDP hears of each gradient once.
        """
        counts, twins = Counter(self.arrivals), {}
        check = cache(partial(_check_untouched, list(counts), _marks(counts)))
        for parameter, arrivals in counts.items():
            twins[parameter] = _twin(parameter, arrivals, check)
            # Whatever reaches the parameter past its twin would be added a second time.
            patches.callback(parameter.register_hook(_refuse).remove)
        for module in model.modules():
            for name, parameter in list(module.named_parameters('', False, False)):
                if parameter in twins:
                    patches.callback(setattr, module, name, parameter)
                    setattr(module, name, twins[parameter])


def _marks(parameters: Iterable[torch.Tensor]) -> list[tuple[torch.Tensor | None, list[int]]]:
    """What tells whether a gradient has been replaced or changed."""
    return [(p.grad, [] if p.grad is None else versions([p.grad])) for p in parameters]


def _check_untouched(parameters: list[torch.Tensor], marks: list[tuple]) -> None:
    for now, then in zip(_marks(parameters), marks, strict=True):
        if now[0] is not then[0] or now[1] != then[1]:
            raise CannotRepeat('the step clears or changes gradients before its backward pass')


def _twin(
    parameter: torch.Tensor, arrivals: int, check_once: Callable[[], None]
) -> torch.nn.Parameter:
    """It shares the parameter's memory, and drops its first ``arrivals`` gradients."""
    numbers = count(1)

    def pass_on(twin: torch.Tensor) -> None:
        check_once()
        # A parameter gets a gradient from each checkpointed part that uses it.
        if next(numbers) > arrivals:
            parameter.grad += twin.grad
        twin.grad = None

    twin = torch.nn.Parameter(parameter.detach())
    twin.register_post_accumulate_grad_hook(pass_on)
    return twin


def _refuse(gradient: torch.Tensor) -> NoReturn:
    raise CannotRepeat('the model reaches a parameter other than as an attribute of its module')
