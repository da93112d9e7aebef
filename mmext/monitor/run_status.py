"""Records how a run began and ended, and passes its findings on to the visualizer."""

import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import indent

from mmengine.runner import Runner
from mmengine.visualization import TensorboardVisBackend

from mmext.compat.reducer import unused_parameters
from mmext.compat.runners import Mode, named_backends
from mmext.core.errors import JobStopped, error_line, is_lost_contact
from mmext.dist.env import job_env

from .findings.bad_steps import explain_unused
from .records import liveness, record_files
from .records.record_files import FOLDER, append, record_file, stamp
from .records.recorder import Recorder

_PUBLISHING_INTERVAL = 10.0  # Seconds.


class RunStatus:
    """A full disk costs these records, and never the run."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._folder = runner, Path(runner.log_dir) / FOLDER
        self.recorder = Recorder(runner, 'status')
        self._publisher = FindingPublisher(runner)
        self._next_look = time.monotonic() + _PUBLISHING_INTERVAL

    @contextmanager
    def keeping(self, mode: Mode, resumes: bool) -> Iterator[None]:
        resumes, ended = resumes or self._runner.iter > 0, threading.Event()
        self.note(
            'start', mode=mode, resumes=resumes, restart=job_env.restarts, **liveness.whoami()
        )
        if self._runner.rank == 0:
            threading.Thread(target=self._beat, args=(ended,), daemon=True).start()
        try:
            yield
        except BaseException as error:
            self._end_with(error)
            raise
        else:
            self._end('finished')
        finally:
            ended.set()

    def note(self, event: str, **fields: object) -> None:
        rank = self._runner.rank
        record = stamp({'event': event, 'step': self._runner.iter, **fields}, rank)
        with suppress(OSError):
            append(record_file(self._folder, 'status', rank), record)

    def publish_findings(self, at_once: bool = True) -> None:
        """Otherwise only every few seconds, since it asks the disk about every rank."""
        if self._runner.rank == 0 and (at_once or time.monotonic() >= self._next_look):
            self._next_look = time.monotonic() + _PUBLISHING_INTERVAL
            self._publisher.publish()

    def abort(self, reason: str) -> None:
        """The process is about to end without leaving its blocks."""
        self._end('failed', error=reason)

    def _beat(self, ended: threading.Event) -> None:
        while not ended.wait(liveness.BEAT):
            with suppress(OSError):
                liveness.beat(self._folder, self._runner.iter)

    def _end_with(self, error: BaseException) -> None:
        if isinstance(error, JobStopped):
            self._end('stopped')
        elif isinstance(error, KeyboardInterrupt):
            self._end('killed')
        else:
            if names := unused_parameters(self._runner.model, error):
                self.recorder.alarm(*explain_unused(self._runner.rank, names))
            self._end(
                'failed',
                error=error_line(error),
                traceback=''.join(traceback.format_exception(error)),
                lost_contact=is_lost_contact(error),
            )

    def _end(self, status: str, **fields: object) -> None:
        self.note('end', status=status, **fields)
        self.publish_findings()


class FindingPublisher:
    """Every backend gets the count of each kind as a scalar. TensorBoard also gets the text."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._folder = runner, Path(runner.log_dir) / record_files.FOLDER
        self._read: Counter = Counter()  # Bytes, by file.
        self._kinds: Counter = Counter()

    def publish(self) -> None:
        try:
            for finding in self._new_findings():
                self._send(finding)
        except Exception as error:  # It must not end the run, or hide the error that ends it.
            self._runner.logger.warning(f'A finding did not reach the visualizer: {error!r}')

    def _new_findings(self) -> list[dict]:
        new = []
        for path in self._folder.glob('findings.*'):
            if path.stat().st_size > self._read[path]:
                findings, self._read[path] = record_files.read_from(path, self._read[path])
                new += findings
        return sorted(new, key=lambda finding: finding['time'])

    def _send(self, finding: dict) -> None:
        tag, step = f'findings/{finding["kind"]}', finding['step']
        self._kinds[tag] += 1
        self._runner.visualizer.add_scalar(tag, self._kinds[tag], step)
        # Indented, or TensorBoard would read file names as Markdown.
        text = indent(f'{finding["message"]}\n{finding["details"]}', '    ')
        for backend in named_backends(self._runner.visualizer).values():
            if isinstance(backend, TensorboardVisBackend):
                backend.experiment.add_text(tag, text, step)
                backend.experiment.flush()
