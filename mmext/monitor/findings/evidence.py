"""Gathers what is known of a step that has just run out of memory."""

import traceback
from contextlib import suppress

from mmengine.runner import Runner

from mmext.monitor.probes.batch import BatchInfo
from mmext.monitor.probes.device import CudaProbe
from mmext.monitor.probes.model_memory import model_memory
from mmext.monitor.probes.oom_errors import at_the_failure, is_on_host, requested_bytes

from .oom_causes import Evidence


def gather_evidence(
    runner: Runner, mode: str, batch: BatchInfo, error: BaseException, probe: CudaProbe | None
) -> Evidence:
    """Call this while the error is being handled, and so still holds the step's tensors."""
    memory = None
    if probe and not is_on_host(error):
        with suppress(RuntimeError):  # A failed CUDA call can leave the device unable to answer.
            memory = at_the_failure(probe.memory(), error)
    frames = traceback.walk_tb(error.__traceback__)
    return Evidence(
        mode,
        batch,
        memory=memory,
        model=model_memory(runner.model, runner.optim_wrapper, mode == 'train', runner.hooks),
        requested=requested_bytes(error),
        files=tuple(frame.f_code.co_filename for frame, _ in frames),
    )
