"""The Runner behind ``runner_type = 'ResilientRunner'``."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.optim import BaseOptimWrapper
from mmengine.runner import BaseLoop, Runner
from mmengine.visualization import Visualizer
from torch.utils.data import DataLoader

from mmext.compat.classes import mix_in
from mmext.compat.collectives import group_timeout
from mmext.compat.datasets import explaining_empty_datasets
from mmext.compat.object_stores import is_on_store
from mmext.compat.patches import Patches
from mmext.compat.reducer import averages_gradients
from mmext.compat.runners import (
    Mode,
    add_hook,
    as_on_rank_0,
    built_loops,
    done_on_rank_0,
    named_backends,
    optim_wrappers,
    sharded_optimizers,
)
from mmext.compat.safe_loading import trusting
from mmext.compat.stock_runner import (
    NeedsNoPatches,
    needing_no_patches,
    run_actions,
    with_mean_batch_size,
)
from mmext.compat.torch_internals import use_whole_teams
from mmext.compat.vis_backends import adopt_backend
from mmext.core.errors import JobStopped, naming_unlisted_classes
from mmext.data.coco.checked_dataset import checking_labels
from mmext.data.shared.shared_dataset import sharing_datasets
from mmext.dist.devices import refuse_unusable_gpus
from mmext.dist.env import job_env
from mmext.dist.rank_setup import setting_up_rank
from mmext.dist.siblings import ending_with_siblings
from mmext.dist.signals import stop_request
from mmext.fast_step.adoption import speed_up_loop, speed_up_step
from mmext.monitor.hooks.gpu_memory_hook import GPUMemoryHook
from mmext.monitor.hooks.hang_watchdog_hook import HangWatchdogHook
from mmext.monitor.hooks.host_memory_hook import HostMemoryHook
from mmext.monitor.hooks.oom_report_hook import OOMReportHook
from mmext.monitor.hooks.phase_timer_hook import PhaseTimerHook
from mmext.monitor.job_log import JobLog
from mmext.monitor.records.recorder import Recorder
from mmext.monitor.run_monitor import RunMonitor

from .base_runner import BaseRunner
from .checkpoint.checkpoint_hook import SafeCheckpointHook, checkpoint_hooks
from .checkpoint.choosing import JOB_KEY
from .checkpoint.manager import Checkpoints
from .checkpoint.portable_config import PortableConfigHook
from .checkpoint.rank_state import SavedRank, gather_rank_states, hidden_state_only
from .checkpoint.saver import refuse_spoilt_weights
from .checkpoint.weights import LoadedWeights
from .dataloader import GuardedLoader
from .ddp import RepeatableDDP
from .eval_loops import GuardedEvalLoop
from .labels_hook import LabelsHook
from .loops import ResumableLoop, build_resumable, plain_loop_warning
from .oom.retry import build_retry_parts
from .optim import GuardedOptimWrapper
from .resume.edits_hook import EditsHook
from .resume.global_batch import keep_batch, ranks_at_start
from .resume.settings import settings_of
from .resume.starting import (
    ORIGINS_KEY,
    Start,
    decide_start,
    origin_name,
    origin_stamp,
    report_restart,
)
from .runner_options import Resilience, StartRequest
from .step import GuardedTrainLoop

_TIMESTAMP = '%Y%m%d_%H%M%S'  # MMEngine names a run's folder so.
_HOOKS = (GPUMemoryHook, HostMemoryHook, OOMReportHook, PhaseTimerHook, HangWatchdogHook)


class ResilientRunner(BaseRunner, NeedsNoPatches):
    """MMEngine's ``Runner``, whose job finishes. See docs/resuming.md and docs/surviving.md.

    Args:
        resilience: The options, which by default are the config's ``resilience``.
    """

    _resume: bool
    _load_from: str | None
    _has_loaded: bool

    def __init__(self, *args: object, resilience: Mapping | None = None, **kwargs: object) -> None:
        if resilience is None and isinstance(config := kwargs.get('cfg'), Config | dict):
            resilience = config.get('resilience')
        self.resilience = Resilience.parse(resilience)
        self.first_step = 0  # The steps that were already trained when this run began.
        self.request: StartRequest | None = None  # `mmext train` sets it. Else it comes from argv.
        self._is_training = self._has_only_scored = False
        self._origins: list[str] = []
        self._stamp = ''  # Of the file that was loaded last.
        self._loaded = LoadedWeights()
        self.monitor = RunMonitor.of(self)
        self.storage = self.monitor.storage
        # The steps after which one failed, in the latest job and its restarts.
        self.failed_validations: set[int] = set()
        self.is_validating = False  # Between the hooks before a validation and those after it.
        self._decided: Start | None = None
        # A rank's step has this many of the config's batches.
        self._batch_factor: float | None = None
        # Given the states of all ranks, rank 0 can save by itself.
        self.rank_states: list[SavedRank] | None = None
        super().__init__(*args, **kwargs)
        self._asked = self._resume, self._load_from

    @classmethod
    def from_cfg(cls, cfg: Config | dict) -> 'ResilientRunner':
        if strategy := cfg.get('strategy'):
            kind = strategy.get('type') if isinstance(strategy, Mapping) else strategy
            raise ValueError(
                f'ResilientRunner trains with DDP, and would ignore strategy={kind!r}: remove '
                "`strategy`, or set runner_type = 'FlexibleRunner', which has none of mmext's guards"
            )
        refuse_unusable_gpus()
        with setting_up_rank(cfg):
            return super().from_cfg(cfg)

    def setup_env(self, env_cfg: dict) -> None:
        # While one rank waits for its storage, the others wait in a collective. NCCL allows 600 s.
        patience = self.resilience.storage_timeout
        group = dict(timeout=max(1800, int(2 * patience))) | env_cfg.get('dist_cfg', {})
        super().setup_env({**env_cfg, 'dist_cfg': group})
        limit = group_timeout() if self.world_size > 1 else None
        self.storage.timeout = min(patience, 0.8 * limit) if limit else patience
        use_whole_teams()
        # It is in local time, so machines in two time zones would log to two folders.
        self._timestamp = as_on_rank_0(_free_timestamp(self.work_dir, self.timestamp))

    def build_visualizer(self, visualizer: Visualizer | dict | None = None) -> Visualizer:
        built = super().build_visualizer(visualizer)
        for backend in named_backends(built).values():
            adopt_backend(backend)
        return built

    def register_hooks(self, *args: object, **kwargs: object) -> None:
        super().register_hooks(*args, **kwargs)
        self.checkpoints = Checkpoints(self)
        # A Runner that was made without a config has these only as its attributes.
        given = dict(
            optim_wrapper=self.optim_wrapper,
            param_scheduler=self.param_schedulers,
            auto_scale_lr=self.auto_scale_lr,
            train_cfg=self._train_loop,
        )
        labels = LabelsHook(self.resilience, lambda: self._is_training and not self._resume)
        self._labels = add_hook(self, labels)
        self._edits = add_hook(self, EditsHook(settings_of(given | self.cfg.to_dict())))
        self._edits.before_building = self._keep_batch_of
        self.job_log = add_hook(self, JobLog(self))
        self._portable = add_hook(self, PortableConfigHook())
        for hook_class in _HOOKS if self.resilience.hooks else ():
            add_hook(self, hook_class())

    def register_hook(self, *args: object, **kwargs: object) -> None:
        super().register_hook(*args, **kwargs)
        for hook in checkpoint_hooks(self):
            mix_in(hook, SafeCheckpointHook, behind=True)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: torch.nn.Module) -> torch.nn.Module:
        model = super().wrap_model(model_wrapper_cfg, model)
        return mix_in(model, RepeatableDDP) if averages_gradients(model) else model

    def build_optim_wrapper(self, optim_wrapper: BaseOptimWrapper | dict) -> BaseOptimWrapper:
        built = super().build_optim_wrapper(optim_wrapper)
        for wrapper in optim_wrappers(built):
            GuardedOptimWrapper.adopt(wrapper)
        return built

    def scale_lr(self, optim_wrapper: BaseOptimWrapper, auto_scale_lr: dict | None = None) -> None:
        with with_mean_batch_size(self, self._batch_factor or 1):
            super().scale_lr(optim_wrapper, auto_scale_lr)

    @staticmethod
    def build_dataloader(
        dataloader: DataLoader | dict, seed: int | None = None, diff_rank_seed: bool = False
    ) -> DataLoader:
        return mix_in(Runner.build_dataloader(dataloader, seed, diff_rank_seed), GuardedLoader)

    def build_train_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        build = partial(build_resumable, self, super().build_train_loop)
        return self._build_loop('train', build, loop)

    def build_val_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        return self._build_loop('val', super().build_val_loop, loop)

    def build_test_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        return self._build_loop('test', super().build_test_loop, loop)

    def _build_loop(self, mode: Mode, build: Callable, options: BaseLoop | dict) -> BaseLoop:
        shares = sharing_datasets() if self.resilience.share_datasets else nullcontext()
        with needing_no_patches(), explaining_empty_datasets(), checking_labels(), shares:
            loop = build(options)
        if self.resilience.fast_step:
            speed_up_loop(loop)
        if mode != 'train':
            GuardedEvalLoop.adopt(loop, mode)
        elif isinstance(loop, ResumableLoop):
            mix_in(loop, GuardedTrainLoop)
        return loop

    def call_hook(self, fn_name: str, **kwargs: object) -> None:
        with self.monitor.hooks(fn_name):
            if fn_name == 'before_run':  # The loops are built by now.
                self._labels.check(self)
                run_actions(self, 'before_run')
            elif fn_name == 'before_train':
                run_actions(self, 'before_train')
                if self.resilience.fast_step:
                    speed_up_step(self)
            self.is_validating &= fn_name != 'after_val_epoch'
            guards = getattr(self._train_loop, 'step_guards', None)
            if guards and fn_name in ('after_train_iter', 'after_train_epoch'):
                guards.call_hooks(super().call_hook, fn_name, **kwargs)
            else:
                super().call_hook(fn_name, **kwargs)
            self.is_validating |= fn_name == 'before_val_epoch'

    def train(self) -> torch.nn.Module:
        """Raises ``JobStopped``, a ``SystemExit``, if a signal has stopped the job."""
        if self._has_only_scored:
            self._has_loaded = self._has_only_scored = False
        else:
            self._loaded.copy_out()
        with (
            stop_request.listening(pass_on=True),
            self.checkpoints.open(),  # First, since a job that is refused must leave no records.
            self.monitor.recording('train', self._asked[0]) as status,
            needing_no_patches(),  # A resume may build samplers again.
        ):
            loop = self.train_loop
            if loop is not None and not isinstance(loop, ResumableLoop):
                self.logger.warning(plain_loop_warning(loop))
                stop_request.stop_listening()
            self._is_training = True
            try:
                with ending_with_siblings(self.world_size > 1):
                    if loop is not None:
                        self._prepare_start()
                    model = super().train()
            except (JobStopped, Exception) as error:
                status.publish_findings()
                self.job_log.end('stopped' if isinstance(error, JobStopped) else 'failed')
                raise
            finally:
                self._is_training = False
            done_on_rank_0(self.checkpoints.wait)
            return model

    def val(self) -> dict:
        with self._evaluating('val'):
            return super().val()

    def test(self) -> dict:
        with self._evaluating('test'):
            return super().test()

    @contextmanager
    def _evaluating(self, mode: Mode) -> Iterator[None]:
        with self.monitor.recording(mode), Patches() as patches:
            if not self._is_training:
                self.job_log.go_on({})
            if loop := self.val_loop if mode == 'val' else self.test_loop:
                retry_parts = None
                if self.resilience.on_oom == 'retry':
                    retry_parts = build_retry_parts(self, patches, Recorder(self, 'guards'))
                guarded = GuardedEvalLoop.adopt(loop, mode)  # A script may have set its own.
                patches.enter_context(guarded.guarding(retry_parts, is_in_training=False))
            yield

    def load_or_resume(self) -> None:
        if self._is_training:
            self._loaded.put_back()
            if not self._has_loaded:
                self._start()
            self.dump_config()
        if self._has_loaded:
            return
        # A validation or a test scores the weights that it is given, whatever `resume` says.
        self._resume = False
        if self._load_from is None and self._asked[0]:
            self._load_from = done_on_rank_0(self.checkpoints.find_newest).path
        super().load_or_resume()
        self._has_only_scored = self._has_loaded

    def _prepare_start(self) -> None:
        """The job's batch and its logs follow from its checkpoint, but are needed before that loads."""
        start = Start()
        if not self._has_loaded:
            request = self.request or StartRequest.recovered(
                *self._asked, self.cfg.filename, sys.argv[1:]
            )
            decide = partial(
                decide_start, self, request, self._edits.settings, job_env.restarts > 0
            )
            start = self._decided = done_on_rank_0(lambda: self.storage.call(decide, self.work_dir))
        if self._batch_factor is None:
            self._batch_factor = keep_batch(self, start.nominal_ranks)
        done_on_rank_0(partial(self.job_log.go_on, start.logs, start.step))
        if self.monitor.status and self.rank == 0:
            self.monitor.status.note('logs', backends=self.job_log.states())

    def _keep_batch_of(self, checkpoint: dict) -> None:
        """For a script that resumes before it trains."""
        if self._batch_factor is None:
            ranks = ranks_at_start(checkpoint, self._edits.settings, self.world_size)
            self._batch_factor = keep_batch(self, ranks)

    def _start(self) -> None:
        start, is_restart = self._decided or Start(), job_env.restarts > 0
        self._resume, self._load_from = start.resumes, start.path
        with trusting(start.is_newest):
            super().load_or_resume()
        self._has_loaded = True
        self.checkpoints.drop_downloads()
        resumed = self._edits.meta if start.resumes else None
        self.checkpoints.expect_run(start.path, resumed, start.is_newest)
        if not isinstance(self.train_loop, ResumableLoop):  # That claims just before it trains.
            self.checkpoints.claim()
        if start.path and not start.is_newest:
            self._origins = [*self._origins, origin_name(self, start.path), self._stamp]
        if is_restart:
            report_restart(self, start.path if start.resumes else None)

    def load_checkpoint(self, filename: str, *args: object, **kwargs: object) -> dict:
        source = str(filename)
        if is_on_store(source):
            self.logger.info(f'Downloading {source}')
            filename = str(self.storage.call(partial(self.checkpoints.fetch, source), source))
        with (
            nullcontext() if self._is_training else self._loaded.loading(self.model),
            naming_unlisted_classes(source),
        ):
            load = partial(super().load_checkpoint, filename, *args, **kwargs)
            # A machine that cannot reach a published model would only wait in vain.
            checkpoint = load() if '://' in str(filename) else self.storage.call(load, source)
        self.checkpoints.drop_downloads()
        self._stamp = origin_stamp(checkpoint.get('meta', {}))
        if not self._is_training:  # The user's script may go on to train.
            self._has_only_scored = False
            self.checkpoints.expect_run(source, None, is_newest=False)
        return checkpoint

    def resume(
        self,
        filename: str,
        resume_optimizer: bool = True,
        resume_param_scheduler: bool = True,
        map_location: str | Callable = 'default',
    ) -> None:
        # This also builds the loop, whose hook must be there to see the checkpoint.
        if isinstance(loop := self.train_loop, ResumableLoop):
            loop.tracker.source = str(filename)
        # While this is set, EMAHook takes a checkpoint's trained weights and not their averages.
        self._resume = True
        try:
            with self._edits.resuming(str(filename), resume_param_scheduler):
                super().resume(filename, resume_optimizer, resume_param_scheduler, map_location)
        finally:
            self._resume = False
        if isinstance(loop, ResumableLoop):
            loop.tracker.pace = self._edits.pace
        if not self._is_training:
            self.checkpoints.expect_run(str(filename), self._edits.meta, is_newest=False)
        self.first_step, self._origins = self.iter, self._edits.meta.get(ORIGINS_KEY, [])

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
        meta = {**(meta or {}), JOB_KEY: job_env.job_name, ORIGINS_KEY: self._origins}
        with self.monitor.phase('checkpoint'), ExitStack() as stack:
            refuse_spoilt_weights(self.model, self.iter)
            if isinstance(loop := built_loops(self).get('train'), ResumableLoop):
                # Without the optimizer no resume could be exact, so the other ranks are not asked.
                ranks = self.rank_states or (
                    gather_rank_states(self) if save_optimizer else [hidden_state_only(self)]
                )
                stack.enter_context(loop.progress_hook.saving(ranks))
            # MMEngine's would make this call on rank 0 alone, and wait for ever.
            for optimizer in sharded_optimizers(self) if save_optimizer else ():
                optimizer.consolidate_state_dict()
                stack.enter_context(Patches()).set(
                    optimizer, 'consolidate_state_dict', lambda: None
                )
            if self.rank != 0:
                return
            place, name = os.path.split(os.path.join(out_dir, filename))
            folder = self.checkpoints.folder_at(place, backend_args, file_client_args)
            save, options = (
                super().save_checkpoint,
                (save_optimizer, save_param_scheduler, meta, by_epoch),
            )
            self.checkpoints.write(
                folder, name, lambda file: save(str(file.parent), file.name, None, *options)
            )
        if save_optimizer and self.monitor.status:
            self.monitor.status.note('save', step=meta['iter'])  # MMEngine has filled it in.

    def dump_config(self) -> None:
        """Never overwrites the config's own file. Only training overwrites an earlier run's copy."""
        if self.rank != 0:
            return
        copy, work = self.config_copy, self.checkpoints.work
        is_taken = not self._is_training and (
            work.is_locked() or (copy and copy.exists() and work.pointer())
        )
        if copy and not is_taken and copy not in self._portable.copies:
            super().dump_config()
            self._portable.add_copy(copy)
        if not self._is_training:
            self._portable.add_copy(Path(self.log_dir, 'vis_data/config.py'))
            self._portable.complete_copies(self.cfg)


def _free_timestamp(work_dir: str, timestamp: str) -> str:
    """Two runs that start within a second would write their logs and records into one folder."""
    while os.path.exists(os.path.join(work_dir, timestamp)):
        later = datetime.strptime(timestamp, _TIMESTAMP) + timedelta(seconds=1)
        timestamp = later.strftime(_TIMESTAMP)
    return timestamp
