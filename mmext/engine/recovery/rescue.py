"""Saves a checkpoint when an error or a hang ends the job.

By then the other ranks wait in a collective that will never end. So a thread on each undoes the
step that is under way and sends the rank's state through the store, and rank 0's thread saves.
"""

import io
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from mmengine.runner import Runner

from mmext.compat.runners import sharded_optimizers
from mmext.core.errors import PeerFailed, error_line
from mmext.core.sizes import GIB, MIB
from mmext.dist.siblings import saving
from mmext.dist.store import JobStore
from mmext.engine.checkpoint.rank_state import SavedRank, join_rank_states, own_rank_state
from mmext.engine.checkpoint.saver import Saver

_LOOK = 0.5  # Seconds between two looks at the store, or at the main thread.
PATIENCE = 30.0  # Seconds, for a rank to come to rest.
_MOST_SECONDS = 300.0  # For all of it.
_CHUNK = 4 * MIB  # torch's store refuses a value of over 8 MiB.
_MOST_BYTES = 2 * GIB  # Of all ranks' states, which the store holds in its memory.


class Rescue:
    """The main thread says with ``allow`` and ``forbid`` when its state is fit to be saved."""

    def __init__(self, runner: Runner, saver: Saver, store: JobStore) -> None:
        self._runner, self._saver, self._store = runner, saver, store.under('rescue')
        self._main_thread = threading.get_ident()
        # On a GPU, a collective may hold up the main thread's stream, and the making of another.
        self._device = next(runner.model.parameters()).device
        self._stream = torch.cuda.Stream(self._device) if self._device.type == 'cuda' else None
        self._lock = threading.Lock()
        self._undo: Callable[[], None] | None = None
        self._since = 0.0  # When the main thread last made progress.
        self._is_taken = self._is_wanted = self._is_parked = False
        self._wake, self._done = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name='mmext-rescue', daemon=True)

    def __enter__(self) -> 'Rescue':
        if self._runner.world_size > 1:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._wake.set()
        if self._thread.is_alive() and not self._is_wanted:
            self._thread.join(2)

    def allow(self, undo: Callable[[], None] = lambda: None) -> None:
        """From now on, ``undo`` takes this rank back to between two steps."""
        self._set(undo)

    def forbid(self) -> None:
        self._set(None)

    def _set(self, undo: Callable[[], None] | None) -> None:
        with self._lock:
            if not self._is_taken:
                self._undo, self._since = undo, time.time()
                return
        self._done.wait(_MOST_SECONDS)
        raise PeerFailed('the job has ended by an error or a hang on another rank')

    def save(self, is_own: bool = True) -> None:
        """For the thread that is about to end the job. It returns once that has been tried.

        Args:
            is_own: False if another rank has gone, without which nothing can be begun.
        """
        self._is_parked |= threading.get_ident() == self._main_thread
        is_possible = is_own and self._undo and not sharded_optimizers(self._runner)
        if self._is_taken or (is_possible and self._saver.has_unsaved_steps):
            self._is_wanted = True
            self._wake.set()
            if self._thread.ident is None:
                self._thread.start()
            self._thread.join(_MOST_SECONDS)

    def _serve(self) -> None:
        try:
            with suppress(RuntimeError):  # The store has gone with rank 0.
                store = self._store.for_another_thread()
                while not (self._wake.wait(_LOOK) or store.count('asked')):
                    pass
                if self._is_wanted or store.count('asked'):
                    self._take_part(store)
        finally:
            self._done.set()

    def _take_part(self, store: JobStore) -> None:
        runner = self._runner
        # The first to come is the rank that has failed. No other can get past its step.
        step = int(store.agree('step', str(runner.iter)))
        store.add('asked')
        try:
            with saving(), self._beside_the_main_thread():
                self._take_over(step)
                state = own_rank_state(runner)
                if runner.rank:
                    return _send(store, runner, state)
                states = [state, *_receive(store, runner.world_size)]
                path = self._saver.write(join_rank_states(states, self._device))
                runner.checkpoints.wait()
                runner.monitor.status.note('rescue', since=self._since)
                runner.logger.error(
                    f'The job ends. --resume goes on after step {step}, from {path}.'
                )
        except Exception as error:
            if store.is_first('failed'):
                runner.logger.error(f'Step {step} could not be saved: {error_line(error)}')
        finally:
            # A launcher ends all ranks once the first has gone.
            store.add('over', runner.rank == 0)
            _wait_for(lambda: store.count('over') or store.count('failed'), _MOST_SECONDS)

    def _take_over(self, step: int) -> None:
        """Wait until the main thread stands still at that step, and then keep it from going on."""
        places: list[tuple] = []

        def is_at_rest() -> bool:
            frame = sys._current_frames()[self._main_thread]
            places.append((id(frame), frame.f_lasti))
            stands_still = self._is_parked or places[-3:] == places[-1:] * 3
            with self._lock:
                # A hook may run a validation, in which EMA has swapped the weights.
                is_fit = bool(self._undo) and not self._runner.is_validating
                self._is_taken = stands_still and is_fit and self._runner.iter == step
            return self._is_taken or self._is_parked

        if not (_wait_for(is_at_rest, PATIENCE, _LOOK) and self._is_taken and self._undo):
            raise RuntimeError(f'rank {self._runner.rank} is not between two steps')
        self._undo()

    @contextmanager
    def _beside_the_main_thread(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield


def _send(store: JobStore, runner: Runner, state: SavedRank) -> None:
    torch.save(state, file := io.BytesIO())
    content = file.getvalue()
    if len(content) * runner.world_size > _MOST_BYTES:
        raise RuntimeError("the gradients of all ranks' accumulations are too large to send")
    starts = range(0, len(content), _CHUNK)
    for number, start in enumerate(starts):
        store.set(f'{runner.rank}/{number}', content[start : start + _CHUNK])
    store.add(f'{runner.rank}/chunks', len(starts))
    store.add('sent')


def _receive(store: JobStore, world_size: int) -> Iterator[SavedRank]:
    _wait_for(lambda: store.count('sent') == world_size - 1 or store.count('failed'), 2 * PATIENCE)
    for rank in range(1, world_size):
        if not (chunks := store.count(f'{rank}/chunks')):
            raise RuntimeError(f'rank {rank} has not sent its state')
        content = b''.join(store.get(f'{rank}/{number}') for number in range(chunks))
        yield torch.load(io.BytesIO(content), weights_only=False)


def _wait_for(condition: Callable[[], object], seconds: float, pause: float = 0.05) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_met := bool(condition())) and time.monotonic() < deadline:
        time.sleep(pause)
    return is_met
