"""How ResilientRunner starts from a checkpoint, resumes, and saves."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path

from mmext.compat.object_stores import is_on_store
from mmext.compat.patches import Patches
from mmext.compat.runners import (
    built_loops,
    done_on_rank_0,
    sharded_optimizers,
)
from mmext.compat.safe_loading import trusting
from mmext.compat.stock_runner import run_actions
from mmext.core.errors import naming_unlisted_classes
from mmext.data.kept_tiles import keep_tiles, stored_tiling
from mmext.dist.env import job_env
from mmext.monitor.job_log import JobLog
from mmext.monitor.run_monitor import RunMonitor

from .base_runner import BaseRunner
from .checkpoint.choosing import JOB_KEY
from .checkpoint.manager import Checkpoints
from .checkpoint.portable_config import PortableConfigHook
from .checkpoint.rank_state import SavedRank, gather_rank_states, hidden_state_only
from .checkpoint.saver import refuse_spoilt_weights
from .checkpoint.weights import LoadedWeights
from .loops import ResumableLoop
from .resume.edits_hook import EditsHook
from .resume.global_batch import keep_batch, ranks_at_start
from .resume.starting import (
    ORIGINS_KEY,
    Start,
    decide_start,
    origin_name,
    origin_stamp,
    report_restart,
)
from .runner_options import StartRequest


class ResumingRunner(BaseRunner):
    """ResilientRunner, its one subclass, builds the attributes that are declared here."""

    checkpoints: Checkpoints
    job_log: JobLog
    _edits: EditsHook
    _portable: PortableConfigHook
    _resume: bool
    _load_from: str | None
    _has_loaded: bool

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.first_step = 0  # The steps that were already trained when this run began.
        self.request: StartRequest | None = None  # `mmext train` sets it. Else it comes from argv.
        self._is_training = self._has_only_scored = False
        self._origins: list[str] = []
        self._stamp = ''  # Of the file that was loaded last.
        self._loaded = LoadedWeights()
        self.monitor = RunMonitor.of(self)
        self.storage = self.monitor.storage
        self._decided: Start | None = None
        # A rank's step has this many of the config's batches.
        self._batch_factor: float | None = None
        # Given the states of all ranks, rank 0 can save by itself.
        self.rank_states: list[SavedRank] | None = None
        super().__init__(*args, **kwargs)
        self._asked = self._resume, self._load_from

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
        if start.tiling is not None:
            self._keep_tiles(start.tiling)
        if self._batch_factor is None:
            self._batch_factor = keep_batch(self, start.nominal_ranks)
        done_on_rank_0(partial(self.job_log.go_on, start.logs, start.step))
        if self.monitor.status and self.rank == 0:
            self.monitor.status.note('logs', backends=self.job_log.states())

    def _keep_tiles(self, record: dict) -> bool:
        with self._building_datasets():
            return keep_tiles(self, record)

    def _building_datasets(self) -> AbstractContextManager:
        raise NotImplementedError

    def _keep_data_of(self, checkpoint: dict) -> None:
        """For a script that resumes before it trains, or a checkpoint that is not in a file."""
        if self._keep_tiles(stored_tiling(checkpoint)) and self._is_training:
            run_actions(self, 'before_run')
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
