"""Takes a third off the time in which a command starts and ends."""

import argparse
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing(args: argparse.Namespace) -> Iterator[None]:
    """What an import makes lasts as long as the process, so the garbage collector need never see it."""
    if not vars(args).get('is_program'):  # Another program's garbage would be kept for ever too.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
