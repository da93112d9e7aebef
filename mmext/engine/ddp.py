"""DDP that can repeat a forward pass, and that rounds alike in a resumed run."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, reduce
from itertools import takewhile

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mmext.compat.collectives import CollectiveRecord, unrecorded_all_gather
from mmext.compat.patches import Patches
from mmext.compat.reducer import averages_gradients, check_all_averaged, will_average


class _CountingReducer:
    """DDP's reducer, which already counts this step's gradients."""

    def __init__(self, reducer: dist.Reducer) -> None:
        self._reducer = reducer

    def __getattr__(self, name: str) -> object:
        return getattr(self._reducer, name)

    def prepare_for_backward(self, outputs: list[torch.Tensor]) -> None:
        """It would start the count again, and send the finished buckets a second time."""


class ForwardRecord:
    """What DDP has done around this step's forward pass.

    Args:
        buffers_came: Called when DDP has overwritten this rank's buffers with those of rank 0.
    """

    def __init__(
        self,
        patches: Patches,
        model: DistributedDataParallel,
        collectives: CollectiveRecord,
        buffers_came: Callable[[], None],
    ) -> None:
        self._model, self._collectives, self._buffers_came = model, collectives, buffers_came
        self._ready_times: list[int] = []  # When DDP last had each gradient, before this step.
        self.start()
        # On the class, since a deep copy of the model would take an own patch along.
        patches.wrap(DistributedDataParallel, '_pre_forward', self._before)
        patches.wrap(DistributedDataParallel, '_post_forward', self._after)

    def start(self) -> None:
        self._passes = 0
        self._is_prepared = self._is_counting = self.is_repeat = False

    def obstacle(self, error: BaseException, has_gradients: bool) -> str | None:
        if self._passes > 1:
            return 'the step makes several forward passes through DDP'
        if self._model._join_config.enable:
            return 'DDP joins uneven inputs'
        if self._passes and not self._is_prepared:
            return 'it failed while DDP set up its buckets or buffers'
        if self._is_counting and self.unrepeatable_backward:
            return f'DDP has {self.unrepeatable_backward}'
        codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
        if ordered_average.__code__ in codes or (has_gradients and self._has_begun_to_finish()):
            return 'it failed while DDP averaged the gradients'
        return None

    def collectives_in_backward(self) -> int:
        """How many DDP has issued in the failed pass. It allocates as much as the gradients take."""
        if not self._is_counting:
            return 0
        reducer = self._model.reducer
        buckets = [set(each.parameters()) for each in reducer._get_zeros_like_grad_buckets()]
        reduced = set().union(*buckets)
        in_order = [p for p in self._model.module.parameters() if p in reduced]
        times = zip(in_order, self._ready_times, reducer.get_backward_stats(), strict=True)
        ready = {parameter for parameter, before, now in times if now != before}
        sent = len(list(takewhile(ready.issuperset, buckets)))  # DDP sends them in order.
        # With the last gradient, it also sends which parameters were used.
        return sent + (sent == len(buckets) and self._model.find_unused_parameters)

    @cached_property
    def unrepeatable_backward(self) -> str | None:
        """Why this DDP's backward pass cannot be repeated. Ask once training has begun."""
        hook = self._model._get_ddp_logging_data().get('comm_hook')
        # No other hook is known to bear a repeated backward pass.
        if hook and hook != ordered_average.__qualname__:
            return f'the communication hook {hook}'
        return 'static_graph=True' if self._model.static_graph else None

    def _has_begun_to_finish(self) -> bool:
        """DDP takes a step for averaged before it copies the averages back, which may allocate."""
        with suppress(RuntimeError):
            check_all_averaged(self._model)
            return will_average(self._model)
        return False

    def _before(
        self, prepare: Callable, model: DistributedDataParallel, /, *args: object, **kwargs: object
    ) -> object:
        if model is not self._model:
            return prepare(model, *args, **kwargs)
        if self.is_repeat and self._is_prepared:
            # Without gradients and buffers, all that is left is to move the inputs.
            with torch.no_grad(), Patches() as patches:
                patches.set(model, 'require_forward_param_sync', False)
                return prepare(model, *args, **kwargs)
        self._passes += 1
        broadcasts = model.will_sync_module_buffers()
        with self._collectives.excused():
            inputs = prepare(model, *args, **kwargs)
        if broadcasts:
            self._buffers_came()
        self._is_prepared = True
        return inputs

    def _after(self, finish: Callable, model: DistributedDataParallel, output: object) -> object:
        if model is self._model and self.is_repeat and self._is_counting:
            with Patches() as patches:
                patches.set(model, 'reducer', _CountingReducer(model.reducer))
                return finish(model, output)
        output = finish(model, output)
        if model is self._model:
            self._is_counting, self._ready_times = True, model.reducer.get_backward_stats()
        return output


def average_in_rank_order(model: torch.nn.Module) -> None:
    """Make DDP gather all ranks' gradients and add them in rank order. Too costly for GPUs."""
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
