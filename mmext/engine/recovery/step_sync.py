"""The one collective that the runner adds to a step, in which ranks agree on what happens next."""

import math
from collections.abc import Callable
from itertools import compress
from typing import NamedTuple

import torch
import torch.distributed as dist
from mmengine.runner import Runner

from mmext.compat.collectives import unrecorded_all_reduce
from mmext.dist.signals import STOP_SIGNALS, stop_request


class SyncResult(NamedTuple):
    """The same on every rank."""

    finite: list[bool]  # For each of the checked numbers, whether it is finite on all ranks.
    signal: int  # 0 unless some rank has been asked to stop.
    save: bool
    sums: list[float]  # Of the checked numbers.


class SyncRequest(NamedTuple):
    """A rank's part in one all-reduce."""

    numbers: torch.Tensor  # This rank's own.
    sums: torch.Tensor  # Over all ranks, once that is done.
    early: dist.Work | None = None


class StepSync:
    """Every rank must make the same calls of it."""

    def __init__(self, runner: Runner, save_is_due: Callable[[], bool]) -> None:
        self._alone, self._save_is_due = runner.world_size == 1, save_is_due
        self._device = next(runner.model.parameters()).device
        self.latest: SyncResult | None = None
        # A round trip over gloo is slow, so it gets a group in which it can run beside DDP's.
        # Over NCCL it is quick, and a second group would cost GPU memory.
        self._side_group = None
        if not self._alone and self._device.type == 'cpu':
            # It lasts as long as the default group. Freeing it sooner can deadlock on the GIL,
            # and crashes a forked worker whose garbage collector gets to it first.
            self._side_group = dist.new_group(backend='gloo')

    def ask(self, is_well: bool = True) -> SyncResult:
        """Whether to save or stop. The one checked number is finite if all ranks are well."""
        own = torch.full((1,), 0 if is_well else math.nan, device=self._device)
        return self.finish(self.request(own, checked=1))[0]

    def request(self, numbers: torch.Tensor, checked: int, beside_ddp: bool = False) -> SyncRequest:
        """The first ``checked`` of the numbers must be finite on all ranks."""
        wishes = [self._save_is_due(), *(stop_request.signal == number for number in STOP_SIGNALS)]
        # A blocking copy to a GPU would wait for it.
        own = torch.tensor(wishes, dtype=torch.float32).to(self._device, non_blocking=True)
        # A sum is finite only if every rank's number is.
        sums = torch.cat([numbers[:checked].float(), own])
        if beside_ddp and self._side_group:
            return SyncRequest(numbers, sums, unrecorded_all_reduce(self._side_group, [sums]))
        return SyncRequest(numbers, sums)

    def finish(self, request: SyncRequest) -> tuple[SyncResult, torch.Tensor]:
        """Waits for the device once. Returns the result, and the request's numbers on the host."""
        numbers, sums, early = request
        if early:
            early.wait()
        elif not self._alone:
            dist.all_reduce(sums, group=self._side_group)
        if self._device.type != 'cpu':
            sums, numbers = torch.cat([sums, numbers]).cpu().split([len(sums), len(numbers)])
        totals = sums.tolist()
        *checked, save = totals[: -len(STOP_SIGNALS)]
        asked = compress(STOP_SIGNALS, totals[-len(STOP_SIGNALS) :])
        finite = list(map(math.isfinite, checked))
        self.latest = SyncResult(finite, next(asked, 0), bool(save), checked)
        return self.latest, numbers
