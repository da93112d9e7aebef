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

import numpy as np
import psutil

FOLDER = Path('work_dirs/benchmarks').absolute()  # Generated data is kept here.
RUNS = int(os.environ.get('RUNS', 5))


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints Markdown, ready for docs/benchmarks.md."""
    lines = [f'| {" | ".join(map(str, row))} |' for row in (header, *rows)]
    print(f'\n{title}\n', lines[0], '|' + '---|' * len(header), *lines[1:], sep='\n', flush=True)


def alternate(contenders: dict[str, Callable[[], dict]]) -> dict[str, dict[str, np.ndarray]]:
    """Runs each in turn, ``RUNS`` times over. Returns each one's measures, with a value a run."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(RUNS)]
    return {
        name: {key: np.array([one[name][key] for one in rounds]) for key in rounds[0][name]}
        for name in contenders
    }


def spread(values: np.ndarray, digits: int = 0, unit: str = '') -> str:
    """The median, and the lowest and the highest."""
    middle, low, high = (f'{value:,.{digits}f}' for value in np.percentile(values, (50, 0, 100)))
    return f'{middle}{unit} ({low} to {high})'


def ratio(first: np.ndarray, second: np.ndarray) -> str:
    """Taken within each round, so that a machine's slow minutes cancel out."""
    return '' if first is second else spread(first / second, 1, 'x')


def timed(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def peak_rss(process: int | str = 'self') -> int:
    # Not getrusage, whose peak is inherited from the process that spawned this one.
    return int(re.findall(r'VmHWM:\s+(\d+)', Path(f'/proc/{process}/status').read_text())[0]) * 1024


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
