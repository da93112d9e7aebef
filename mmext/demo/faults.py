"""What the demo's job has to survive. Its config imports this."""

import os
import signal

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner


@HOOKS.register_module()
class DemoFaultsHook(Hook):
    """On the last rank: a NaN after a quarter of the steps, and a pre-emption after half."""

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: dict) -> None:
        if runner.rank != runner.world_size - 1:
            return
        if runner.iter == runner.max_iters // 4:
            data_batch['inputs'][0] = data_batch['inputs'][0] * float('nan')
        elif runner.iter == runner.max_iters // 2:
            os.kill(os.getpid(), signal.SIGTERM)
