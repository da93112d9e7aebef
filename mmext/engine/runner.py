"""The Runner behind ``runner_type = 'ResilientRunner'``."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import datetime, timedelta
from functools import partial

import torch
from mmengine.config import Config
from mmengine.optim import BaseOptimWrapper
from mmengine.runner import BaseLoop, Runner
from mmengine.visualization import Visualizer
from torch.utils.data import DataLoader

from mmext.compat.classes import mix_in
from mmext.compat.collectives import group_timeout
from mmext.compat.datasets import explaining_empty_datasets
from mmext.compat.patches import Patches
from mmext.compat.reducer import averages_gradients
from mmext.compat.runners import (
    Mode,
    add_hook,
    as_on_rank_0,
    done_on_rank_0,
    named_backends,
    optim_wrappers,
)
from mmext.compat.stock_runner import (
    NeedsNoPatches,
    needing_no_patches,
    run_actions,
    with_mean_batch_size,
)
from mmext.compat.torch_internals import use_whole_teams
from mmext.compat.vis_backends import adopt_backend
from mmext.core.errors import JobStopped
from mmext.data.coco.checked_dataset import checking_labels
from mmext.data.shared.shared_dataset import sharing_datasets
from mmext.dist.devices import refuse_unusable_gpus
from mmext.dist.rank_setup import setting_up_rank
from mmext.dist.siblings import ending_with_siblings
from mmext.dist.signals import stop_request
from mmext.fast_step.adoption import speed_up_metrics, speed_up_step
from mmext.monitor.hooks.gpu_memory_hook import GPUMemoryHook
from mmext.monitor.hooks.hang_watchdog_hook import HangWatchdogHook
from mmext.monitor.hooks.host_memory_hook import HostMemoryHook
from mmext.monitor.hooks.oom_report_hook import OOMReportHook
from mmext.monitor.hooks.phase_timer_hook import PhaseTimerHook
from mmext.monitor.job_log import JobLog
from mmext.monitor.records.recorder import Recorder

from .checkpoint.checkpoint_hook import SafeCheckpointHook, checkpoint_hooks
from .checkpoint.manager import Checkpoints
from .checkpoint.portable_config import PortableConfigHook
from .dataloader import GuardedLoader
from .ddp import RepeatableDDP
from .eval_loops import GuardedEvalLoop
from .labels_hook import LabelsHook
from .loops import ResumableLoop, build_resumable, plain_loop_warning
from .oom.retry import build_retry_parts
from .optim import GuardedOptimWrapper
from .resume.edits_hook import EditsHook
from .resume.settings import settings_of
from .resuming_runner import ResumingRunner
from .runner_options import Resilience
from .step import GuardedTrainLoop

_TIMESTAMP = '%Y%m%d_%H%M%S'  # MMEngine names a run's folder so.
_HOOKS = (GPUMemoryHook, HostMemoryHook, OOMReportHook, PhaseTimerHook, HangWatchdogHook)


class ResilientRunner(ResumingRunner, NeedsNoPatches):
    """MMEngine's ``Runner``, whose job finishes. See docs/resuming.md and docs/surviving.md.

    Args:
        resilience: The options, which by default are the config's ``resilience``.
    """

    def __init__(self, *args: object, resilience: Mapping | None = None, **kwargs: object) -> None:
        if resilience is None and isinstance(config := kwargs.get('cfg'), Config | dict):
            resilience = config.get('resilience')
        self.resilience = Resilience.parse(resilience)
        # The steps after which one failed, in the latest job and its restarts.
        self.failed_validations: set[int] = set()
        self.is_validating = False  # Between the hooks before a validation and those after it.
        super().__init__(*args, **kwargs)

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
        self._edits.before_building = self._keep_data_of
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

    @contextmanager
    def _building_datasets(self) -> Iterator[None]:
        shares = sharing_datasets() if self.resilience.share_datasets else nullcontext()
        with needing_no_patches(), explaining_empty_datasets(), checking_labels(), shares:
            yield

    def _build_loop(self, mode: Mode, build: Callable, options: BaseLoop | dict) -> BaseLoop:
        with self._building_datasets():
            loop = build(options)
        if isinstance(loop.dataloader, GuardedLoader):
            loop.dataloader.collates_compactly = self.resilience.fast_step
        if mode != 'train':
            GuardedEvalLoop.adopt(loop, mode)
            if self.resilience.fast_step:
                speed_up_metrics(loop)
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
            self.is_validating &= fn_name != 'after_val_epoch'
            guards = getattr(self._train_loop, 'step_guards', None)
            if guards and fn_name in ('after_train_iter', 'after_train_epoch'):
                guards.call_hooks(super().call_hook, fn_name, **kwargs)
            else:
                super().call_hook(fn_name, **kwargs)
            self.is_validating |= fn_name == 'before_val_epoch'
            # After the hooks, which may have changed what has a faster twin.
            if self.resilience.fast_step and fn_name == 'before_train':
                speed_up_step(self)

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


def _free_timestamp(work_dir: str, timestamp: str) -> str:
    """Two runs that start within a second would write their logs and records into one folder."""
    while os.path.exists(os.path.join(work_dir, timestamp)):
        later = datetime.strptime(timestamp, _TIMESTAMP) + timedelta(seconds=1)
        timestamp = later.strftime(_TIMESTAMP)
    return timestamp
