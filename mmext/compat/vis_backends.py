"""MMEngine's visualizer backends, made to go on with an earlier run, and never to end training."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, NamedTuple

from mmengine.config import Config
from mmengine.visualization import (
    BaseVisBackend,
    LocalVisBackend,
    MLflowVisBackend,
    TensorboardVisBackend,
    WandbVisBackend,
)

from mmext.core.errors import error_line
from mmext.core.log import get_logger

from .classes import mix_in

Ending = Literal['finished', 'stopped', 'failed']


class Sequel(NamedTuple):
    """Where a backend goes on."""

    state: dict  # What its ``state`` gave then. Empty for a new job.
    step: int
    work_dir: Path


class LenientBackend(BaseVisBackend):
    """What fails to be written is dropped."""

    ending: Ending = 'finished'  # For ``close`` to report.
    _save_dir: str
    _env_initialized: bool
    _least_pause = 0.0
    _paused_until = 0.0  # Not 0 since the last write has failed.

    def state(self) -> dict:
        """For a checkpoint, in built-in types."""
        return {}

    def go_on(self, sequel: Sequel) -> None:
        """As a run begins, or goes back."""

    def add_scalar(self, *args: object, **kwargs: object) -> None:
        self._leniently(partial(super().add_scalar, *args, **kwargs))

    def add_scalars(self, *args: object, **kwargs: object) -> None:
        self._leniently(partial(super().add_scalars, *args, **kwargs))

    def add_image(self, *args: object, **kwargs: object) -> None:
        self._leniently(partial(super().add_image, *args, **kwargs))

    def close(self) -> None:
        self._paused_until = min(self._paused_until, 1)
        self._leniently(self._close)

    def _close(self) -> None:
        super().close()

    def _leniently(self, write: Callable[[], None]) -> None:
        if (began := time.monotonic()) < self._paused_until:
            return
        try:
            write()
        except Exception as error:  # Each service has errors of its own.
            if not self._paused_until:
                get_logger().warning(
                    f'{type(self).__name__} cannot write, so it will have a gap. Training goes on. '
                    f'{error_line(error)}'
                )
            # A client may try for minutes each time, which must not become most of the run.
            now = time.monotonic()
            self._paused_until = now + max(self._least_pause, 10 * (now - began))
            self._recover()
        else:
            self._paused_until = self._paused_until * (self._paused_until > began)

    def _recover(self) -> None:
        """A write has failed."""


class _Local(LenientBackend):
    """Each run's files begin with what the job has logged up to the checkpoint."""

    def _files(self) -> tuple[Path, Path]:
        folder = Path(self._save_dir)
        return folder / Path(self._scalar_save_file).name, folder / f'{folder.parent.name}.json'

    def state(self) -> dict:
        run = Path(self._save_dir).parent.name
        return dict(run=run, sizes=[f.stat().st_size if f.is_file() else 0 for f in self._files()])

    def go_on(self, sequel: Sequel) -> None:
        run, sizes = sequel.state.get('run', ''), sequel.state.get('sizes', ())
        names = self._files()[0].name, f'{run}.json'
        for file, name, size in zip(self._files(), names, sizes, strict=False):
            with suppress(OSError), Path(sequel.work_dir, run, 'vis_data', name).open('rb') as old:
                lines = old.read(size).splitlines(keepends=True)
                # A full disk can leave a part of a line, in front of the next.
                file.write_bytes(b''.join(line for line in lines if _is_whole(line)))


def _is_whole(line: bytes) -> bool:
    return line.endswith(b'}\n') and line.count(b'{') == line.count(b'}')


class _OneRun(LenientBackend):
    """The Runner's constructor would begin a new run, so the config waits until ``go_on``."""

    _config: Config | None = None
    _is_open = _is_sequel = False

    def add_config(self, config: Config, **kwargs: object) -> None:
        self._config = config
        if self._is_open:
            self._add_config(config)

    def _add_config(self, config: Config) -> None:
        super().add_config(config)

    def state(self) -> dict:
        return dict(folder=Path(self._save_dir).parent.name)

    def go_on(self, sequel: Sequel) -> None:
        if self._is_open:
            return
        own = Path(self._save_dir)
        if 'folder' in sequel.state:
            if self._env_initialized:  # A script has logged before it trained.
                self.close()
            if own.name == 'vis_data' and own.parents[1] == sequel.work_dir:
                self._save_dir = str(sequel.work_dir / sequel.state['folder'] / own.name)
            self._env_initialized, self._is_sequel = False, True
        if not self._env_initialized:
            self._join(sequel.state)
            self._env_initialized = True
        self._is_open = True
        if self._config:
            self._leniently(partial(self._add_config, self._config))

    def _join(self, state: dict) -> None:
        self._init_env()


class _Tensorboard(_OneRun):
    _least_pause = 60.0  # Each new try makes a file.

    def go_on(self, sequel: Sequel) -> None:
        super().go_on(sequel)
        if sequel.state:
            self._leniently(partial(self._hide_from, sequel.step + 1))

    def _hide_from(self, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        event = Event(session_log=SessionLog(status=SessionLog.START))
        self.experiment._get_file_writer().add_event(event, step)

    def _recover(self) -> None:
        self._env_initialized = False  # The writer's thread has ended with the error.


class _MLflow(_OneRun):
    def state(self) -> dict:
        return dict(super().state(), id=vars(self).get('_run_id'))

    def _join(self, state: dict) -> None:
        if state.get('id'):
            os.environ['MLFLOW_RUN_ID'] = state['id']  # The constructor's first call then joins it.
        try:
            self._init_env()
            run = self._mlflow.active_run() or self._mlflow.start_run()
        except Exception as error:
            if not state.get('id'):
                raise
            get_logger().warning(f"MLflow's earlier run cannot go on: {error_line(error)}")
            os.environ.pop('MLFLOW_RUN_ID', None)
            self._is_sequel = False
            return self._join({})
        self._run_id = run.info.run_id
        return None

    def _add_config(self, config: Config) -> None:
        if self._is_sequel:  # MLflow refuses a new value for a parameter.
            self._tracked_config_keys = ()
        super()._add_config(config)

    def _close(self) -> None:
        if mlflow := vars(self).get('_mlflow'):
            status = dict(finished='FINISHED', stopped='KILLED', failed='FAILED')[self.ending]
            self._mlflow = SimpleNamespace(log_artifact=mlflow.log_artifact, end_run=lambda: None)
            try:
                super()._close()
            finally:
                self._mlflow = mlflow
                mlflow.end_run(status)


class _Wandb(_OneRun):
    _init_kwargs: dict | None

    def state(self) -> dict:
        return dict(super().state(), id=vars(self).get('_run_id'))

    def _join(self, state: dict) -> None:
        if state.get('id'):
            options = dict(id=state['id'], resume='allow', allow_val_change=True)
            self._init_kwargs = options | (self._init_kwargs or {})
        self._init_env()
        self._run_id = self._wandb.run.id

    def _close(self) -> None:
        if run := vars(self).get('_wandb') and self._wandb.run:
            if self.ending == 'stopped':
                run.mark_preempting()
            run.finish(exit_code=int(self.ending != 'finished'))


_MIXINS = {
    LocalVisBackend: _Local,
    TensorboardVisBackend: _Tensorboard,
    MLflowVisBackend: _MLflow,
    WandbVisBackend: _Wandb,
}


def adopt_backend(backend: BaseVisBackend) -> LenientBackend:
    mixins = (mixin for kind, mixin in _MIXINS.items() if isinstance(backend, kind))
    return mix_in(backend, next(mixins, LenientBackend))
