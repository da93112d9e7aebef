"""Ends a rank once another on its machine has died.

Under NCCL the rank would wait for the dead one, where no handler of torchrun's SIGTERM can run,
until torchrun killed it 30 s later.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from mmext.core.processes import end_process_tree, fate_of

from .env import job_env

_INTERVAL = 0.5
_GRACE = 2.0  # Seconds, in which the rank may end by an error of its own.
# Whatever is in here is on its way to becoming a checkpoint, and is worth waiting for.
unfinished_saves: set[object] = set()


@contextmanager
def saving() -> Iterator[None]:
    unfinished_saves.add(save := object())
    try:
        yield
    finally:
        unfinished_saves.discard(save)


@contextmanager
def ending_with_siblings(is_one_job: bool = True) -> Iterator[None]:
    """In this block, end this rank if another on its machine dies. All must leave it together."""
    is_over, siblings, ranks = threading.Event(), [], 0
    if is_one_job and job_env.is_torchrun:
        siblings = psutil.Process().parent().children()
        ranks = job_env.local_ranks(job_env.rank_info('pytorch').world_size)
    # Otherwise the parent is not torchrun, but a script around this rank.
    if len(siblings) == ranks > 1 and all(map(_is_python, siblings)):
        threading.Thread(target=_watch, args=(siblings, is_over), daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _watch(siblings: list[psutil.Process], is_over: threading.Event) -> None:
    while 'dead' not in map(fate_of, siblings):
        if is_over.wait(_INTERVAL):
            return
    while not is_over.wait(_GRACE):
        if not unfinished_saves:
            end_process_tree(128 + signal.SIGTERM)


def _is_python(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.exe() == psutil.Process().exe()
    return True  # It has died already.
