"""The Runner behind ``runner_type = 'ResilientRunner'``."""

import copy
from collections.abc import Mapping

import torch
from mmengine.config import Config
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop, Runner

from mmext.monitor.gpu_memory_hook import GPUMemoryHook
from mmext.monitor.hang_watchdog_hook import HangWatchdogHook
from mmext.monitor.host_memory_hook import HostMemoryHook
from mmext.monitor.oom_report_hook import OOMReportHook
from mmext.monitor.phase_timer_hook import PhaseTimerHook
from mmext.upstream.loaders import loads_by_index
from mmext.upstream.patches import Patches
from mmext.upstream.runners import add_hook, built_loops

from .cpu_ranks import prepare_cpu_ranks
from .loops import (
    LoaderWithoutIndices,
    ResumableEpochBasedTrainLoop,
    ResumableIterBasedTrainLoop,
    ResumableLoop,
)
from .options import Resilience
from .rank_state import gather_rank_states

_HOOKS = (GPUMemoryHook, HostMemoryHook, OOMReportHook, PhaseTimerHook, HangWatchdogHook)
_RESUMABLE = {
    EpochBasedTrainLoop: ResumableEpochBasedTrainLoop,
    IterBasedTrainLoop: ResumableIterBasedTrainLoop,
}


class ResilientRunner(Runner):
    """MMEngine's ``Runner``, whose resumed run is the unbroken run. See docs/resuming.md.

    Args:
        resilience: The options, which by default are the config's ``resilience``.
    """

    def __init__(self, *args: object, resilience: Mapping | None = None, **kwargs: object) -> None:
        if resilience is None and isinstance(config := kwargs.get('cfg'), Config | dict):
            resilience = config.get('resilience')
        self.resilience = Resilience.parse(resilience)
        super().__init__(*args, **kwargs)

    @classmethod
    def from_cfg(cls, cfg: Config | dict) -> 'ResilientRunner':
        cfg = copy.deepcopy(cfg)
        prepare_cpu_ranks(cfg)
        return super().from_cfg(cfg)

    def register_hooks(self, *args: object, **kwargs: object) -> None:
        super().register_hooks(*args, **kwargs)
        for hook_class in _HOOKS if self.resilience.hooks else ():
            add_hook(self, hook_class())

    def build_train_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        """Build a stock loop's config as the resumable loop, and any other as it is."""
        stock = _loop_class(loop) if isinstance(loop, dict) else None
        if stock is None or stock not in _RESUMABLE:
            return super().build_train_loop(loop)
        options = {key: loop[key] for key in loop if key not in ('type', 'by_epoch')}
        try:
            return super().build_train_loop(dict(options, type=_RESUMABLE[stock]))
        except LoaderWithoutIndices as error:
            options.pop('_scope_', None)
            return stock(self, error.loader, **options)

    def train(self) -> torch.nn.Module:
        loop = self.train_loop
        if loop is not None and not isinstance(loop, ResumableLoop):
            is_stock = type(loop) in _RESUMABLE and not loads_by_index(loop.dataloader)
            remedy = (
                'its dataloader has no batches of indices'
                if is_stock
                else 'derive it from ResumableEpochBasedTrainLoop or ResumableIterBasedTrainLoop'
            )
            self.logger.warning(
                f'{type(loop).__name__} runs as it is, without seeded steps, an exact resume, or a '
                f'resume within an epoch or on another number of ranks: {remedy}.'
            )
        return super().train()

    def resume(self, filename: str, *args: object, **kwargs: object) -> None:
        # This also builds the loop, whose hook must be there to see the checkpoint.
        if isinstance(loop := self.train_loop, ResumableLoop):
            loop.tracker.source = str(filename)
        super().resume(filename, *args, **kwargs)

    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: dict | None = None,
        save_optimizer: bool = True,
        *args: object,
        **kwargs: object,
    ) -> None:
        """Call this on every rank, as ``CheckpointHook`` does. Only rank 0 writes."""
        loop = built_loops(self).get('train')
        with Patches() as patches:
            # Without the optimizer, no resume could be exact.
            if isinstance(loop, ResumableLoop) and save_optimizer:
                patches.set(loop.progress_hook, 'saved_ranks', gather_rank_states(self))
            super().save_checkpoint(
                out_dir, filename, file_client_args, save_optimizer, *args, **kwargs
            )


def _loop_class(options: dict) -> type[BaseLoop] | None:
    if ('type' in options) == ('by_epoch' in options):  # The Runner refuses these.
        return None
    if 'by_epoch' in options:
        return EpochBasedTrainLoop if options['by_epoch'] else IterBasedTrainLoop
    if not isinstance(options['type'], str):
        return options['type']
    with LOOPS.switch_scope_and_registry(options.get('_scope_')) as loops:
        return loops.get(options['type'])
