"""Keeps the results of a step's collectives, so that one rank can repeat the step alone."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
import torch.distributed as dist

from mmext.compat.collectives import (
    POINT_TO_POINT,
    Issue,
    comes_from_sync_bn,
    counted_collectives,
    intercept_collectives,
)
from mmext.compat.patches import Patches
from mmext.compat.torch_internals import versions
from mmext.core.errors import CannotRepeat
from mmext.core.nested import flatten

_ONLY_ONCE = 'the step calls a collective, which the other ranks call only once'


class _Recorded:
    """One collective. Its caller gets this in place of torch's ``Work``, and waits when it likes."""

    def __init__(self, call: tuple, results: list[torch.Tensor]) -> None:
        self.call, self._pending = call, results
        self.work: dist.Work | None = None
        self._versions: list[int] | None = None
        # Callers go on to change the results, and copying them must not be what runs out of memory.
        # torch's SyncBN makes most collectives and never changes its results, so they need no copy.
        self.kept = results if comes_from_sync_bn() else list(map(torch.empty_like, results))

    def wait(self, *args: object, **kwargs: object) -> bool:
        is_done = self.work.wait(*args, **kwargs) if self.work else True
        if self._versions is None:
            if self._pending is not self.kept:
                _copy_all(self.kept, self._pending)
            self._pending, self._versions = [], self._versions_now()
        return is_done

    def __getattr__(self, name: str) -> object:
        self.wait()  # Through a future, the results could change unseen.
        return getattr(self.work, name)

    def is_whole(self) -> bool:
        self.wait()
        return self._versions_now() == self._versions

    def _versions_now(self) -> list[int]:
        return versions([tensor for tensor in self.kept if not tensor.is_inference()])


class CollectiveRecord:
    def __init__(self, patches: Patches) -> None:
        self.stop()
        self._known = 0  # What the groups will have counted, if none has escaped the record.
        intercept_collectives(patches, self._around)

    def stop(self) -> None:
        self._obstacle: str | None = None
        self._recorded: list[_Recorded] = []
        self._to_replay: deque[_Recorded] = deque()
        self._handle: Callable | None = None

    def start(self) -> None:
        self.stop()
        self._handle, self._known = self._record, counted_collectives()

    def obstacle(self) -> str | None:
        """Why the step cannot be repeated. It waits for the collectives that are under way."""
        if self._obstacle or all(recorded.is_whole() for recorded in self._recorded):
            return self._obstacle
        return 'the step has changed the result of a collective'

    def unrecorded(self) -> int:
        """Collectives since ``start`` of a kind that this class does not know, or from C++."""
        return counted_collectives() - self._known

    @contextmanager
    def excused(self) -> Iterator[None]:
        """For a part of the step that a repeat leaves out."""
        handle, self._handle, before = self._handle, None, counted_collectives()
        try:
            yield
        finally:
            self._handle = handle
            self._known += counted_collectives() - before

    def rewind(self) -> None:
        """Replay the recorded collectives, and issue any later ones for real."""
        self._to_replay = deque(self._recorded)

    @property
    def is_caught_up(self) -> bool:
        return not self._to_replay

    def watch(self) -> None:
        """For a step that will be repeated in parts: any collective is then an obstacle."""
        self.start()
        self._handle = self._note

    def forbid(self) -> None:
        self._handle = self._refuse

    def _around(
        self, issue: Issue, name: str, group: dist.ProcessGroup, args: tuple
    ) -> dist.Work | None:
        if self._handle is None:
            return issue()
        results = [one.detach() for one in flatten(args[:1]) if isinstance(one, torch.Tensor)]
        return self._handle(issue, name, group, results)

    def _note(self, issue: Issue, *_: object) -> dist.Work | None:
        self._obstacle = _ONLY_ONCE
        return issue()

    def _refuse(self, *_: object) -> NoReturn:
        raise CannotRepeat(_ONLY_ONCE)

    def _record(
        self, issue: Issue, name: str, group: dist.ProcessGroup, results: list[torch.Tensor]
    ) -> _Recorded | dist.Work | None:
        call = name, group, [(result.shape, result.dtype) for result in results]
        if self._to_replay:
            return self._replay(call, results)
        if name in POINT_TO_POINT:
            self._obstacle = 'the step sends tensors from rank to rank'
            return issue()
        recorded = _Recorded(call, results)
        try:
            with self.excused():
                recorded.work = issue()
        except Exception:
            self._obstacle = 'it failed within a collective'
            raise
        self._recorded.append(recorded)
        if recorded.work is None:  # On newer torch, NCCL gives none unless async_op is set.
            recorded.wait()
            return None
        return recorded

    def _replay(self, call: tuple, results: list[torch.Tensor]) -> dist.Work | None:
        recorded = self._to_replay.popleft()
        if call != recorded.call:
            raise CannotRepeat('the second attempt called other collectives than the first')
        _copy_all(results, recorded.kept)
        return recorded.work


def _copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.data.copy_(source)  # Autograd does not see what a collective writes.
