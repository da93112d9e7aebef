"""Says which rank a stuck job is waiting for."""

import os
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

from ..checks import positive_number
from .hang import RankState, describe, diagnose
from .heartbeat import Heartbeat
from .timeline import TimelineHook

ABORT_STATUS = 124
_FRAMES = 14
_OWN_FOLDER = str(Path(__file__).parent)


class HangWatchdogHook(TimelineHook):
    """Logs every rank's phase and stack when one makes no progress for ``timeout`` seconds.

    Args:
        abort: Then end the job with status 124, unless it only waits for rank 0's metrics or saving.
    """

    channel = 'watchdog'

    def __init__(self, timeout: float = 300, abort: bool = False) -> None:
        self.timeout, self.abort = positive_number(timeout, 'timeout'), abort

    def begin(self) -> None:
        self._main_thread = threading.get_ident()
        self._beat = min(self.timeout / 10, 10)
        self._finished = self._aborting = False
        self._reported: tuple | None = None
        journal = self.journal
        self._heartbeat = Heartbeat(
            journal.store, journal.prefix, journal.world_size, self._beat, self._own_state
        )
        # A second thread, which never touches the store and so cannot get stuck with it.
        ended = threading.Event()
        watcher = threading.Thread(target=self.attempt, args=(self._watch, ended), daemon=True)
        watcher.start()
        self.run.undo.callback(self._heartbeat.stop)
        self.run.undo.callback(ended.set)

    def end(self, crashed: bool) -> None:
        self._finished = not crashed

    def _own_state(self) -> RankState:
        timeline, loop = self.timeline, self.runner._train_loop
        frames = traceback.walk_stack(sys._current_frames().get(self._main_thread))
        stack = [
            f'{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}'
            for frame, line in frames
            if not frame.f_code.co_filename.startswith(_OWN_FOLDER)
        ]
        # The counters have moved on by the time that validation runs.
        ahead = timeline.phase not in ('val_data', 'val_step', 'metric') and not self._finished
        return RankState(
            rank=self.journal.rank,
            phase=timeline.phase,
            waiting_in=timeline.waiting_in,
            stage=timeline.stage,
            waits=timeline.waits,
            skipping=timeline.skipping,
            epoch=getattr(loop, 'epoch', 0) + ahead,
            step=getattr(loop, 'iter', 0) + ahead,
            stalled=time.perf_counter() - timeline.moved,
            stack=stack[:_FRAMES][::-1],
            finished=self._finished,
            aborting=self._aborting,
            host=socket.gethostname(),
            pid=os.getpid(),
        )

    def _watch(self, ended: threading.Event) -> None:
        woke = time.monotonic()
        while not ended.wait(self._beat):
            overslept, woke = time.monotonic() - woke > 5 * self._beat, time.monotonic()
            if (
                overslept
            ):  # This process was suspended. Give it time to move, and to hear the others.
                ended.wait(self.timeout)
                woke = time.monotonic()
            else:
                self._look()

    def _look(self) -> None:
        own, heartbeat = self._own_state(), self._heartbeat
        ranks = range(self.journal.world_size)
        states = [own if rank == own.rank else heartbeat.state_of(rank) for rank in ranks]
        if any(state.aborting for state in states):
            self._exit()
        store_lost = heartbeat.store_lost
        reporter = next((s for s in states if not (s.silent or s.finished)), None) is own
        # Without news, only a rank's own stall counts.
        watched = states if reporter and not store_lost else [own]
        stalled = [s for s in watched if s.stalled >= self.timeout and not s.finished]
        if not stalled:
            self._reported = None
        if not stalled or not reporter:
            return
        for state in states:
            if state.silent and state.host == own.host:
                state.fate = _fate(state.pid)
        finding = diagnose(states, store_lost)
        if self._reported != (finding.kind, finding.rank):
            self._reported = finding.kind, finding.rank
            # Without the store, every rank is the first that it knows to be alive.
            if not store_lost or own.rank <= 1:
                self.journal.alarm(finding, describe(states))
        if self.abort and finding.kind == 'hang':
            self._aborting = True
            time.sleep(3 * self._beat)  # For the other machines to hear of it.
            self._exit()

    def _exit(self) -> None:
        # No exception can reach a main thread that sits in a collective.
        for worker in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                worker.kill()
        sys.stdout.flush()
        os._exit(ABORT_STATUS)


def _fate(pid: int) -> str:
    try:
        status = psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return 'dead'
    return {psutil.STATUS_STOPPED: 'stopped', psutil.STATUS_ZOMBIE: 'dead'}.get(status, '')
