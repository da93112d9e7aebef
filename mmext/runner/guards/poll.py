"""The one collective that the runner adds to a step, in which ranks agree on what happens next."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from mmengine.runner import Runner

from mmext.core.signals import STOP_SIGNALS, stop_request


class Tally(NamedTuple):
    """The same on every rank."""

    finite: list[bool]  # For each of the checked numbers, whether it is finite on all ranks.
    signal: int  # 0 unless some rank has been asked to stop.
    save: bool


class Poll:
    def __init__(self, runner: Runner, save_is_due: Callable[[], bool]) -> None:
        self._alone, self._save_is_due = runner.world_size == 1, save_is_due
        self._device = next(runner.model.parameters()).device
        self.latest: Tally | None = None

    def take(
        self, numbers: torch.Tensor | None = None, checked: int = 0
    ) -> tuple[Tally, torch.Tensor]:
        """Call this on every rank. It waits for the device once.

        Args:
            numbers: They come back on the host. The first ``checked`` go into the tally.
        """
        numbers = torch.empty(0, device=self._device) if numbers is None else numbers
        wishes = [self._save_is_due(), *(stop_request.signal == number for number in STOP_SIGNALS)]
        if self._alone:
            numbers = numbers.cpu()
            sums = [*numbers.tolist()[:checked], *wishes]
        else:
            # A sum is finite only if every rank's number is. A blocking copy would be a second wait.
            own = torch.tensor(wishes, dtype=torch.float32).to(self._device, non_blocking=True)
            shared = torch.cat([numbers[:checked].float(), own])
            dist.all_reduce(shared)
            shared, numbers = torch.cat([shared, numbers]).cpu().split([len(shared), len(numbers)])
            sums = shared.tolist()
        save, *signals = sums[checked:]
        signal = next((n for n, count in zip(STOP_SIGNALS, signals, strict=True) if count), 0)
        self.latest = Tally(list(map(math.isfinite, sums[:checked])), signal, bool(save))
        return self.latest, numbers
