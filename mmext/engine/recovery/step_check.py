"""Finds out whether a backward pass was finite on every rank."""

import math

import torch
from mmengine.optim import AmpOptimWrapper, ApexOptimWrapper, OptimWrapper

from mmext.compat.torch_internals import flat_copy, norms
from mmext.monitor.findings.bad_steps import Checked

from .buffers import BufferBackup
from .step_sync import Ballot, Poll, Tally

_CHECKED = 3  # The fields of Checked.


class StepCheck:
    """The model's ``terms``, its log_vars, come to the host in the same copy as the poll's answer."""

    def __init__(
        self,
        wrapper: OptimWrapper,
        loss: torch.Tensor,
        backup: BufferBackup,
        terms: dict,
        poll: Poll,
    ) -> None:
        self._wrapper, self._backup, self._poll = wrapper, backup, poll
        # Detached: the loss's hook holds this object, and the graph must not hold itself.
        self._loss = loss.detach()
        self._terms = {n: t.detach() for n, t in terms.items() if torch.is_tensor(t) and not t.ndim}
        self._scaled = scales_loss(wrapper)
        self._ballot: Ballot | None = None

    def measure(self, beside_ddp: bool = False) -> Ballot:
        """Call this once the gradients are complete, and if possible still this rank's own."""
        gradients, variances = gradients_of(self._wrapper), self._backup.variances()
        numbers = [
            self._loss.sum() if self._loss.ndim else self._loss,
            self._size(gradients),
            flat_copy(variances).sum(dtype=torch.float32)
            if variances
            else self._loss.new_zeros(()),
            *(term.to(self._loss.device, non_blocking=True) for term in self._terms.values()),
        ]
        self._ballot = self._poll.fill_in(torch.stack(numbers), _CHECKED, beside_ddp)
        return self._ballot

    def _size(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        if not gradients:
            return self._loss.new_zeros(())
        if self._scaled:
            # The scale grows until an element overflows, long after its square has. Times 0, the
            # largest element is 0 or NaN, and no sum over the ranks can overflow.
            return torch.stack(norms(gradients, math.inf)).max() * 0
        return torch.stack(norms(gradients, 2)).sum()

    def result(self) -> tuple[Tally, Checked, dict[str, torch.Tensor]]:
        """The verdict of all ranks, and this rank's numbers and terms on the host."""
        tally, numbers = self._poll.count(self._ballot or self.measure())
        terms = dict(zip(self._terms, numbers.unbind()[_CHECKED:], strict=True))
        return tally, Checked(*numbers.tolist()[:_CHECKED]), terms


def gradients_of(wrapper: OptimWrapper) -> list[torch.Tensor]:
    parameters = (p for group in wrapper.optimizer.param_groups for p in group['params'])
    return [gradient for p in parameters if (gradient := p.grad) is not None]


def scales_loss(wrapper: OptimWrapper) -> bool:
    if isinstance(wrapper, AmpOptimWrapper):
        return wrapper.loss_scaler.is_enabled()
    return isinstance(wrapper, ApexOptimWrapper)
