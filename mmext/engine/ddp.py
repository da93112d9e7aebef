"""DDP that can repeat a forward pass, and that rounds alike in a resumed run."""

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import reduce
from itertools import takewhile
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mmext.compat.collectives import unrecorded_all_gather
from mmext.compat.patches import Patches
from mmext.compat.reducer import averages_gradients, check_all_averaged, will_average

T = TypeVar('T')


@dataclass
class ForwardRecord:
    """What DDP has done around this step's forward pass."""

    excused: Callable[[], AbstractContextManager]  # For collectives that a repeat leaves out.
    buffers_came: Callable[[], None]  # Called once DDP has put rank 0's buffers over this rank's.
    passes: int = 0
    is_prepared: bool = False
    is_counting: bool = False
    is_repeat: bool = False
    ready_times: list[int] = field(default_factory=list)  # Of each gradient, before this step.

    def clear(self) -> None:
        self.passes = 0
        self.is_prepared = self.is_counting = self.is_repeat = False


class RepeatableDDP(DistributedDataParallel):
    """Makes DDP count a forward pass and its repeat as one, while it has a ``forward_record``.

    Before a pass, DDP may rebuild its buckets and broadcast the buffers, which are collectives. After
    it, DDP starts to count the gradients. None of that may happen twice in a step.
    """

    forward_record: ForwardRecord | None = None

    def _pre_forward(self, *args: object, **kwargs: object) -> tuple:
        if (record := self.forward_record) is None:
            return super()._pre_forward(*args, **kwargs)
        if record.is_repeat and record.is_prepared:
            # Without gradients and buffers, all that is left is to move the inputs.
            with torch.no_grad(), Patches() as patches:
                patches.set(self, 'require_forward_param_sync', False)
                return super()._pre_forward(*args, **kwargs)
        record.passes += 1
        broadcasts = self.will_sync_module_buffers()
        with record.excused():
            inputs = super()._pre_forward(*args, **kwargs)
        if broadcasts:
            record.buffers_came()
        record.is_prepared = True
        return inputs

    def _post_forward(self, output: T) -> T:
        record = self.forward_record
        if record and record.is_repeat and record.is_counting:
            with Patches() as patches:
                patches.set(self, 'reducer', _CountingReducer(self.reducer))
                return super()._post_forward(output)
        output = super()._post_forward(output)
        if record:
            record.is_counting, record.ready_times = True, self.reducer.get_backward_stats()
        return output

    def repeat_obstacle(
        self, record: ForwardRecord, error: BaseException, has_gradients: bool
    ) -> str | None:
        """Why the attempt that has raised ``error`` cannot be repeated."""
        if record.passes > 1:
            return 'the step makes several forward passes through DDP'
        if self._join_config.enable:
            return 'DDP joins uneven inputs'
        if record.passes and not record.is_prepared:
            return 'it failed while DDP set up its buckets or buffers'
        if record.is_counting and (feature := self.unrepeatable_feature()):
            return f'DDP has {feature}'
        codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
        if ordered_average.__code__ in codes or (has_gradients and self._has_begun_to_finish()):
            return 'it failed while DDP averaged the gradients'
        return None

    def unrepeatable_feature(self) -> str | None:
        """What keeps the backward pass from being repeated. Ask once training has begun."""
        hook = self._get_ddp_logging_data().get('comm_hook')
        # No other hook is known to bear a repeated backward pass.
        if hook and hook != ordered_average.__qualname__:
            return f'the communication hook {hook}'
        return 'static_graph=True' if self.static_graph else None

    def collectives_in_backward(self, record: ForwardRecord) -> int:
        """How many DDP has issued in the failed pass. This call allocates the gradients' size."""
        if not record.is_counting:
            return 0
        buckets = [set(each.parameters()) for each in self.reducer._get_zeros_like_grad_buckets()]
        reduced = set().union(*buckets)
        in_order = [p for p in self.module.parameters() if p in reduced]
        times = zip(in_order, record.ready_times, self.reducer.get_backward_stats(), strict=True)
        ready = {parameter for parameter, before, now in times if now != before}
        sent = len(list(takewhile(ready.issuperset, buckets)))  # DDP sends them in order.
        # With the last gradient, it also sends which parameters were used.
        return sent + (sent == len(buckets) and self.find_unused_parameters)

    def _has_begun_to_finish(self) -> bool:
        """DDP marks the averaging as done before it copies the results back, which may allocate."""
        with suppress(RuntimeError):
            check_all_averaged(self)
            return will_average(self)
        return False


class _CountingReducer:
    """DDP's reducer, which already counts this step's gradients."""

    def __init__(self, reducer: dist.Reducer) -> None:
        self._reducer = reducer

    def __getattr__(self, name: str) -> object:
        return getattr(self._reducer, name)

    def prepare_for_backward(self, outputs: list[torch.Tensor]) -> None:
        """Does nothing. The real method would send the finished buckets a second time."""


def average_in_rank_order(model: torch.nn.Module) -> None:
    """Make DDP gather all ranks' gradients and add them in rank order. Too costly for GPUs.

    DDP rearranges its buckets after the first step of a process, and the order in which gloo adds
    three or more ranks depends on a number's place in its bucket.
    """
    if averages_gradients(model) and model.device_type == 'cpu' and model.process_group.size() > 2:
        with suppress(RuntimeError):  # The model has a hook already, and DDP takes only one.
            model.register_comm_hook(model.process_group, ordered_average)


def ordered_average(
    group: dist.ProcessGroup, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    share = bucket.buffer().div_(group.size())
    shares = [torch.empty_like(share) for _ in range(group.size())]
    gathered = unrecorded_all_gather(group, [shares], [share]).get_future()

    def add_up(done: torch.futures.Future) -> torch.Tensor:
        done.wait()  # Raises if a rank has died.
        return share.copy_(reduce(torch.add, shares))

    return gathered.then(add_up)
