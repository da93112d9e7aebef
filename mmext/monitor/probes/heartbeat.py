"""Exchanges the ranks' states through the job's store, on a thread that may get stuck doing so."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace

from mmext.dist.store import JobStore


@dataclass
class RankState:
    rank: int
    phase: str = 'other'
    waiting_in: str | None = None
    stage: int = 0
    waits: int = 0
    skipping: bool = False
    storage: str = ''  # The error that the rank, or one of its workers, is waiting out.
    epoch: int = 0
    step: int = 0
    stalled: float = 0.0  # Seconds without progress.
    stack: list[str] = field(default_factory=list)
    finished: bool = False
    aborting: bool = False
    host: str = ''
    pid: int = 0
    silent: float = 0.0  # Set by the reader: seconds without a sign of life, if that is too long.
    fate: str = ''  # Set by a reader on the same machine: 'stopped' or 'dead'.
    # On GPUs a collective returns at once, and the rank then waits wherever it next needs the
    # device. Only these two tell who is behind: see Timeline.calls.
    issued: int | None = None
    calls: list[tuple[int, str]] = field(default_factory=list)


class Heartbeat:
    """Publishes ``own_state()`` every ``beat`` seconds, and keeps the latest of other ranks.

    Ranks 0 and 1 read all ranks, so that one of them has the whole picture if the other stops. To
    spare the store, any other rank stops reading once it finds a lower rank alive.
    """

    def __init__(
        self, store: JobStore, world_size: int, beat: float, own_state: Callable[[], RankState]
    ) -> None:
        self._store, self._world_size = store, world_size
        self._beat, self._own_state = beat, own_state
        self._heard: dict[int, tuple[int, float, RankState]] = {}  # Beat number, when, state.
        self._started = self._contact = time.monotonic()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name='mmext-heartbeat', daemon=True)
        if world_size > 1:
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            # The thread publishes one last state, which says that the rank has finished.
            self._thread.join(2)

    def _too_long(self, since: float) -> float:
        seconds = time.monotonic() - since
        return seconds if seconds > 5 * self._beat else 0

    @property
    def store_lost(self) -> bool:
        return self._world_size > 1 and self._too_long(self._contact) > 0

    def state_of(self, rank: int) -> RankState:
        _, when, state = self._heard.get(rank) or (0, self._started, RankState(rank))
        silent = 0 if state.finished else self._too_long(when)
        return replace(state, silent=silent, stalled=state.stalled + time.monotonic() - when)

    def _run(self) -> None:
        # If the store fails, stop: ``store_lost`` will say so, and retries would flood the console.
        with suppress(RuntimeError):
            store = self._store.for_another_thread()
            while True:
                last = self._stopping.is_set()
                own = self._own_state()
                store.set(f'state/{own.rank}', json.dumps(asdict(own)))
                store.add(f'beat/{own.rank}')
                if last:
                    return
                for rank in range(self._world_size):
                    self._contact = time.monotonic()
                    if rank != own.rank and self._listen(store, rank) and 1 < own.rank > rank:
                        break
                self._stopping.wait(self._beat)

    def _listen(self, store: JobStore, rank: int) -> bool:
        """Whether that rank is alive and still running."""
        beat = store.count(f'beat/{rank}')
        if beat > self._heard.get(rank, (0,))[0]:
            state = RankState(**json.loads(store.get(f'state/{rank}')))
            self._heard[rank] = beat, time.monotonic(), state
        state = self.state_of(rank)
        return not (state.silent or state.finished)
