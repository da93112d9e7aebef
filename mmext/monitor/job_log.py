"""Makes one record of a job, however many runs it takes."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.compat.runners import named_backends
from mmext.compat.vis_backends import Ending, LenientBackend, Sequel, adopt_backend
from mmext.core.errors import check_format

from .records.curve import CurveWriter
from .records.record_files import FOLDER

KEY, _VERSION = 'mmext_log', 1  # In a checkpoint's meta.


def stored_log(meta: Mapping) -> dict:
    """By the name of each of the visualizer's backends, where it was."""
    record = meta.get(KEY, dict(version=_VERSION, backends={}))
    check_format(record['version'], _VERSION, "the checkpoint's record of its logs")
    return record['backends']


class JobLog(Hook):
    """A checkpoint says where each log was, so that a resume or a rollback goes on from there."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._loaded: dict = {}
        self.curve = CurveWriter(Path(runner.log_dir, FOLDER) if runner.rank == 0 else None)

    def _backends(self) -> dict[str, LenientBackend]:
        backends = named_backends(self._runner.visualizer) if self._runner.rank == 0 else {}
        return {name: adopt_backend(backend) for name, backend in backends.items()}

    def states(self) -> dict:
        states = {}
        for name, backend in self._backends().items():
            with suppress(OSError):
                states[name] = backend.state()
        return states

    def go_on(self, states: Mapping, step: int = 0) -> None:
        """Without ``states``, begin a new job's logs."""
        for name, backend in self._backends().items():
            backend.ending = 'finished'
            backend.go_on(Sequel(states.get(name, {}), step, Path(self._runner.work_dir)))

    def go_back(self) -> None:
        """To the checkpoint that was loaded last."""
        self.curve.go_on_from(self._runner.iter)
        self.go_on(self._loaded, self._runner.iter)

    def end(self, ending: Ending) -> None:
        """For a run that gets no ``after_run``, in which LoggerHook would close them."""
        self.curve.flush()
        for backend in self._backends().values():
            backend.ending = ending
            backend.close()

    def before_train(self, runner: Runner) -> None:
        self.curve.go_on_from(runner.iter)

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        if metrics and runner.monitor.training:
            self.curve.add_scores(runner.iter, metrics)

    def after_train(self, runner: Runner) -> None:
        self.curve.flush()

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self.curve.flush()
        checkpoint['meta'][KEY] = dict(version=_VERSION, backends=self.states())

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._loaded = stored_log(checkpoint.get('meta', {}))
