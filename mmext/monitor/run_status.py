"""Records how a run began and ended, and that it is still alive. ``records/history.py`` reads it."""

import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from mmengine.runner import Runner

from mmext.compat.patches import Patches
from mmext.compat.reducer import unused_parameters
from mmext.compat.runners import Mode
from mmext.core.errors import JobStopped, error_line, is_lost_contact
from mmext.dist.env import restart_count

from .findings.unused_parameters import explain_unused
from .publisher import FindingPublisher
from .records import liveness
from .records.record_files import FOLDER, append, record_file, stamp
from .records.recorder import Journal


class RunStatus:
    """A full disk costs these records, and never the run."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._folder = runner, Path(runner.log_dir) / FOLDER
        self.journal = Journal(runner, 'status')
        self._publisher = FindingPublisher(runner)
        self._has_begun = False

    @classmethod
    def of(cls, runner: Runner) -> 'RunStatus | None':
        """That of the run that is under way."""
        return vars(runner).get('mmext_status')

    @classmethod
    def kept(
        cls, runner: Runner, mode: Mode, resumes: bool = False
    ) -> AbstractContextManager['RunStatus']:
        """Keep the status of the run in this block, unless an enclosing block does."""
        status = cls.of(runner)
        return nullcontext(status) if status else cls(runner).keeping(mode, resumes)

    @contextmanager
    def keeping(self, mode: Mode, resumes: bool) -> Iterator['RunStatus']:
        with Patches() as patches:
            patches.set(self._runner, 'mmext_status', self)
            self._start(patches, mode, resumes or self._runner.iter > 0)
            try:
                yield self
            except BaseException as error:
                self._end_with(error)
                raise
            self._end('finished')

    def note(self, event: str, **fields: object) -> None:
        rank = self._runner.rank
        record = stamp({'event': event, 'step': self._runner.iter, **fields}, rank)
        with suppress(OSError):
            append(record_file(self._folder, 'status', rank), record)

    def loop_begins(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.note('loop')

    def abort(self, reason: str) -> None:
        """The process is about to end without leaving its blocks."""
        self._end('failed', error=reason)

    def _start(self, patches: Patches, mode: Mode, resumes: bool) -> None:
        self.note('start', mode=mode, resumes=resumes, restart=restart_count(), **liveness.whoami())
        if self._runner.rank == 0:
            self._publisher.follow_logging(patches)
            ended = threading.Event()
            threading.Thread(target=self._beat, args=(ended,), daemon=True).start()
            patches.callback(ended.set)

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
                self.journal.alarm(*explain_unused(self._runner.rank, names))
            self._end(
                'failed',
                error=error_line(error),
                traceback=''.join(traceback.format_exception(error)),
                lost_contact=is_lost_contact(error),
            )

    def _end(self, status: str, **fields: object) -> None:
        self.note('end', status=status, **fields)
        if self._runner.rank == 0:
            self._publisher.publish()
