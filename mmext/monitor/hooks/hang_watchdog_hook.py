"""Says which rank a stuck job is waiting for."""

import math
import os
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from mmext.compat.collectives import group_timeout, issued_collectives
from mmext.compat.runners import built_loops
from mmext.core.options import positive_number
from mmext.core.processes import end_process_tree, fate_of
from mmext.dist.env import job_env
from mmext.dist.signals import stop_request
from mmext.monitor.findings.hang import describe, diagnose
from mmext.monitor.probes.heartbeat import Heartbeat, RankState

from .monitor_hook import TimelineHook

ABORT_STATUS = 124
_FRAMES = 14
# Frames in these folders only wrap the calls that users want to see.
_WRAPPERS = (str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / 'compat'))


class HangWatchdogHook(TimelineHook):
    """Logs every rank's phase and stack when one makes no progress for ``timeout`` seconds.

    Args:
        abort: Then end the job with status 124, also if no restart will follow. A wait for the
            storage, or for rank 0's metrics or saving, never ends it.
    """

    channel = 'watchdog'

    def __init__(self, timeout: float = 300, abort: bool = False) -> None:
        self.timeout, self.abort = positive_number(timeout, 'timeout'), abort

    def begin(self) -> None:
        self._main_thread = threading.get_ident()
        # The process group ends the job at its own timeout, so the report must come before that.
        self._group_timeout = group_timeout() if self.recorder.world_size > 1 else None
        self._patience = min(self.timeout, 0.8 * (self._group_timeout or math.inf))
        self._beat = min(self._patience / 10, 10)
        self._finished = self._aborting = False
        self._reported: tuple | None = None
        self._excused = -math.inf
        recorder = self.recorder
        self._heartbeat = Heartbeat(
            recorder.store, recorder.world_size, self._beat, self._own_state
        )
        # A second thread, which never touches the store and so cannot get stuck with it.
        ended = threading.Event()
        watcher = threading.Thread(target=self.attempt, args=(self._watch, ended), daemon=True)
        watcher.start()
        self.run.patches.callback(self._heartbeat.stop)
        self.run.patches.callback(ended.set)

    def end(self, crashed: bool) -> None:
        self._finished = not crashed

    def _own_state(self) -> RankState:
        timeline, loop = self.timeline, built_loops(self.runner).get('train')
        frames = traceback.walk_stack(sys._current_frames().get(self._main_thread))
        stack = [
            f'{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}'
            for frame, line in frames
            if not frame.f_code.co_filename.startswith(_WRAPPERS)
        ]
        # The loop counts finished steps and epochs, so the one under way is the next.
        ahead = timeline.phase not in ('val_data', 'val_step', 'metric') and not self._finished
        return RankState(
            rank=self.recorder.rank,
            phase=timeline.phase,
            waiting_in=timeline.waiting_in,
            stage=timeline.stage,
            waits=timeline.waits,
            skipping=timeline.is_reloading,
            storage=self.run.storage.waiting_for,
            epoch=(loop.epoch if loop else 0) + ahead,
            step=(loop.iter if loop else 0) + ahead,
            stalled=time.perf_counter() - timeline.moved,
            stack=stack[:_FRAMES][::-1],
            finished=self._finished,
            aborting=self._aborting,
            host=socket.gethostname(),
            pid=os.getpid(),
            issued=issued_collectives() if self.run.probe else None,
            calls=list(timeline.calls),
        )

    def _watch(self, ended: threading.Event) -> None:
        woke = time.monotonic()
        while not ended.wait(self._beat):
            overslept, woke = time.monotonic() - woke > 5 * self._beat, time.monotonic()
            if overslept:
                # This process was suspended. Let it catch up, and hear the others, before judging.
                ended.wait(self._patience)
                woke = time.monotonic()
            else:
                self._look()

    def _look(self) -> None:
        own, heartbeat = self._own_state(), self._heartbeat
        ranks = range(self.recorder.world_size)
        states = [own if rank == own.rank else heartbeat.state_of(rank) for rank in ranks]
        if any(state.aborting for state in states):
            self._exit()
        store_lost = heartbeat.store_lost
        reporter = next((s for s in states if not (s.silent or s.finished)), None) is own
        # Without the store, the other ranks' states are stale: only this rank's stall counts.
        watched = states if reporter and not store_lost else [own]
        stalled = [s for s in watched if s.stalled >= self._patience and not s.finished]
        if not stalled:
            self._reported = None
        if not stalled or not reporter:
            return
        for state in states:
            if state.silent and state.host == own.host:
                state.fate = fate_of(state.pid)
        finding = diagnose(states, store_lost, self._group_timeout)
        if self._reported != (finding.kind, finding.rank):
            self._reported = finding.kind, finding.rank
            # Without the store every rank takes itself for the reporter, so let only two speak.
            if not store_lost or own.rank <= 1:
                self.recorder.alarm(finding, describe(states))
        # The wait for a storage that has just come back was no hang.
        if finding.kind != 'hang':
            self._excused = time.monotonic()
        is_overdue = any(state.stalled >= self.timeout for state in stalled)
        is_overdue &= time.monotonic() - self._excused >= self.timeout
        is_wanted = self.abort or job_env.restarts_left or stop_request.signal
        if is_wanted and finding.kind == 'hang' and is_overdue:
            if not (store_lost or any(state.silent for state in states)):
                if stop_request.signal:
                    stop_request.tell_launcher(stop_request.signal)
                self.run.before_abort()
            self._aborting = True
            time.sleep(3 * self._beat)  # For the other machines to hear of it.
            self._exit()

    def _exit(self) -> None:
        # No exception can reach a main thread that sits in a collective.
        with suppress(OSError):
            if self.run.status:
                self.run.status.abort('HangWatchdogHook ended the job, which hung')
        end_process_tree(ABORT_STATUS)
