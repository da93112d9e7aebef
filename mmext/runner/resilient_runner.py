"""The Runner behind ``runner_type = 'ResilientRunner'``."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop, Runner

from mmext.coco.shared_dataset import sharing_datasets
from mmext.core.attempts import job_name, restart_count, torchrun_restarts
from mmext.core.errors import JobStopped
from mmext.core.signals import stop_request
from mmext.core.tokens import hide_tokens_in_config
from mmext.monitor.gpu_memory_hook import GPUMemoryHook
from mmext.monitor.hang_watchdog_hook import HangWatchdogHook
from mmext.monitor.host_memory_hook import HostMemoryHook
from mmext.monitor.oom_report_hook import OOMReportHook
from mmext.monitor.phase_timer_hook import PhaseTimerHook
from mmext.monitor.run_status import RunStatus
from mmext.upstream.checkpoint_hook import (
    checkpoint_hooks,
    follow_moved_folder,
    is_local,
    remove_after_saving,
)
from mmext.upstream.loaders import loads_by_index
from mmext.upstream.openmp import use_whole_teams
from mmext.upstream.patches import Patches
from mmext.upstream.records import explain_empty_datasets
from mmext.upstream.restarts import forget_earlier_attempts
from mmext.upstream.runners import add_hook, as_on_rank_0, built_loops

from .checkpoints.choosing import JOB_KEY
from .checkpoints.writing import refuse_spoilt_weights, whole_or_absent
from .cpu_ranks import building_for_cpu_ranks
from .guarding import guard_evaluation
from .loops import (
    LoaderWithoutIndices,
    ResumableEpochBasedTrainLoop,
    ResumableIterBasedTrainLoop,
    ResumableLoop,
)
from .options import Resilience
from .rank_state import gather_rank_states
from .slurm_gpus import building_for_own_gpus
from .starting import newest_checkpoint, refuse_damaged, report_restart

_HOOKS = (GPUMemoryHook, HostMemoryHook, OOMReportHook, PhaseTimerHook, HangWatchdogHook)
_RESUMABLE = {
    EpochBasedTrainLoop: ResumableEpochBasedTrainLoop,
    IterBasedTrainLoop: ResumableIterBasedTrainLoop,
}


class ResilientRunner(Runner):
    """MMEngine's ``Runner``, whose job finishes. See docs/resuming.md and docs/surviving.md.

    Args:
        resilience: The options, which by default are the config's ``resilience``.
    """

    _resume: bool
    _load_from: str | None

    def __init__(self, *args: object, resilience: Mapping | None = None, **kwargs: object) -> None:
        if resilience is None and isinstance(config := kwargs.get('cfg'), Config | dict):
            resilience = config.get('resilience')
        self.resilience = Resilience.parse(resilience)
        self.first_step = 0  # The steps that were already trained when this run began.
        # `resume` and `load_from`, if there is nothing to resume. --resume overwrites the config's.
        self.without_checkpoint: tuple[bool, str | None] = False, None
        self._is_restart = False
        explain_empty_datasets()
        super().__init__(*args, **kwargs)

    @classmethod
    def from_cfg(cls, cfg: Config | dict) -> 'ResilientRunner':
        cfg = copy.deepcopy(cfg)
        hide_tokens_in_config(cfg)
        with Patches() as patches:
            if torchrun_restarts():
                forget_earlier_attempts(patches)
            with building_for_cpu_ranks(cfg), building_for_own_gpus(cfg):
                return super().from_cfg(cfg)

    def setup_env(self, env_cfg: dict) -> None:
        super().setup_env(env_cfg)
        use_whole_teams()
        # It is in local time, so machines in two time zones would log to two folders.
        self._timestamp = as_on_rank_0(self.timestamp)

    def register_hooks(self, *args: object, **kwargs: object) -> None:
        super().register_hooks(*args, **kwargs)
        for hook_class in _HOOKS if self.resilience.hooks else ():
            add_hook(self, hook_class())

    def build_train_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        with self._sharing():
            return self._build_resumable(loop)

    def build_val_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        with self._sharing():
            return super().build_val_loop(loop)

    def build_test_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        with self._sharing():
            return super().build_test_loop(loop)

    def _sharing(self) -> AbstractContextManager[None]:
        return sharing_datasets() if self.resilience.share_datasets else nullcontext()

    def _build_resumable(self, loop: BaseLoop | dict) -> BaseLoop:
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
        """Raises ``JobStopped``, a ``SystemExit``, if a signal has stopped the job."""
        self._is_restart = restart_count() > 0 and not self._has_loaded
        with stop_request.listening(pass_on=True), RunStatus.kept(self, 'train', self._resume):
            loop = self.train_loop
            if loop is not None and not isinstance(loop, ResumableLoop):
                self._warn_of_plain_loop(loop)
                stop_request.stop_listening()
            try:
                with Patches() as patches:
                    for hook in checkpoint_hooks(self):
                        remove_after_saving(patches, hook)
                    return super().train()
            except JobStopped:
                self.visualizer.close()  # As after_run would, which no hook gets after a stop.
                raise

    def val(self) -> dict:
        with RunStatus.kept(self, 'val'), Patches() as patches:
            if self.val_loop:
                guard_evaluation(patches, self.val_loop, 'val', self.resilience)
            return super().val()

    def test(self) -> dict:
        with RunStatus.kept(self, 'test'), Patches() as patches:
            if self.test_loop:
                guard_evaluation(patches, self.test_loop, 'test', self.resilience)
            return super().test()

    def _warn_of_plain_loop(self, loop: BaseLoop) -> None:
        is_stock = type(loop) in _RESUMABLE and not loads_by_index(loop.dataloader)
        remedy = (
            'its dataloader has no batches of indices'
            if is_stock
            else 'derive it from ResumableEpochBasedTrainLoop or ResumableIterBasedTrainLoop'
        )
        self.logger.warning(
            f'{type(loop).__name__} runs as it is, without seeded steps, an exact resume, or the '
            f'guards against signals, bad steps and bad samples: {remedy}.'
        )

    def load_or_resume(self) -> None:
        """A restart goes on from its job's newest checkpoint. Without one, it does as it was told."""
        if self._has_loaded:
            return
        takes_newest = self._resume and self._load_from is None
        newest = None
        if takes_newest or self._is_restart:
            newest = newest_checkpoint(self, own_only=not takes_newest)
        if newest:
            self._resume, self._load_from = True, newest  # EMAHook reads _resume.
        elif takes_newest:
            resumes, self._load_from = self.without_checkpoint
            self._resume = resumes and self._load_from is not None
        if self._resume and not newest:
            refuse_damaged(str(self._load_from))
        super().load_or_resume()
        if self._is_restart:
            report_restart(self, self._load_from if self._resume else None)
            self._is_restart = False

    def resume(self, filename: str, *args: object, **kwargs: object) -> None:
        # This also builds the loop, whose hook must be there to see the checkpoint.
        if isinstance(loop := self.train_loop, ResumableLoop):
            loop.tracker.source = str(filename)
        super().resume(filename, *args, **kwargs)
        follow_moved_folder(self)
        self.first_step = self.iter

    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: dict | None = None,
        save_optimizer: bool = True,
        save_param_scheduler: bool = True,
        meta: dict | None = None,
        by_epoch: bool = True,
        backend_args: dict | None = None,
    ) -> None:
        """Call this on every rank, as ``CheckpointHook`` does. Only rank 0 writes."""
        refuse_spoilt_weights(self.model, self.iter)
        loop, meta = built_loops(self).get('train'), {**(meta or {}), JOB_KEY: job_name()}
        with Patches() as patches:
            # Without the optimizer, no resume could be exact.
            if isinstance(loop, ResumableLoop) and save_optimizer:
                patches.set(loop.progress_hook, 'saved_ranks', gather_rank_states(self))
            # Remote stores take an object whole or not at all by themselves.
            if self.rank == 0 and not file_client_args and is_local(out_dir, backend_args):
                partial = patches.enter_context(whole_or_absent(Path(out_dir, filename)))
                out_dir, filename = str(partial.parent), partial.name
            options = save_optimizer, save_param_scheduler, meta, by_epoch, backend_args
            super().save_checkpoint(out_dir, filename, file_client_args, *options)
        if self.rank == 0 and save_optimizer and (status := RunStatus.of(self)):
            status.note('save', step=meta['iter'])  # MMEngine has filled it in.


def _loop_class(options: dict) -> type[BaseLoop] | None:
    if ('type' in options) == ('by_epoch' in options):  # The Runner refuses these.
        return None
    if 'by_epoch' in options:
        return EpochBasedTrainLoop if options['by_epoch'] else IterBasedTrainLoop
    if not isinstance(options['type'], str):
        return options['type']
    with LOOPS.switch_scope_and_registry(options.get('_scope_')) as loops:
        return loops.get(options['type'])
