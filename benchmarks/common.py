"""What the benchmarks share."""

import multiprocessing
import os
import platform
import re
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import psutil


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints Markdown, ready for docs/benchmarks.md."""
    lines = [f'| {" | ".join(map(str, row))} |' for row in (header, *rows)]
    print(f'\n{title}\n', lines[0], '|' + '---|' * len(header), *lines[1:], sep='\n', flush=True)


def timed(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def peak_rss() -> int:
    # Not getrusage, whose peak is inherited from the process that spawned this one.
    return int(re.findall(r'VmHWM:\s+(\d+)', Path('/proc/self/status').read_text())[0]) * 1024


def _answer(pipe: Any, function: Callable, args: tuple) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        pipe.send((function(*args), None))
    except Exception:
        pipe.send((None, traceback.format_exc()))


def isolated(function: Callable, *args: Any, method: str = 'fork') -> Any:
    """Calls ``function`` in a quiet process of its own, with its own caches and peak memory."""
    context = multiprocessing.get_context(method)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(sender, function, args))
    process.start()
    sender.close()
    result, error = receiver.recv()
    process.join()
    if error:
        raise RuntimeError(error)
    return result


def main(*parts: Callable[[], None]) -> None:
    """Runs the parts named on the command line, or all."""
    import torch

    warnings.simplefilter('ignore')
    by_name = {part.__name__: part for part in parts}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f'no part {sorted(unknown)}: choose among {list(by_name)}')
    memory = psutil.virtual_memory().total / 2**30
    print(
        f'{os.cpu_count()} cores, {memory:.0f} GiB, {platform.machine()}, torch {torch.__version__}'
    )
    for name in sys.argv[1:] or by_name:
        by_name[name]()
