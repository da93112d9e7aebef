"""Makes DDP's average of the gradients round alike in a resumed run and in an unbroken one.

DDP rearranges its buckets after the first step of a process, and the order in which gloo adds three
or more ranks depends on a number's place in its bucket.
"""

from contextlib import suppress
from functools import reduce

import torch
import torch.distributed as dist

from mmext.compat.collectives import unrecorded_all_gather
from mmext.compat.reducer import averages_gradients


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
