"""Before the job is queued: steps a rank, host memory, and whether it fits on the GPU."""

import argparse
import json
import os
import sys
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING

from mmext.core.sizes import MIB, format_size, parse_size

from .arguments import add_config_arguments, load_config, positive_int

if TYPE_CHECKING:
    from mmext.check.verdict import Verdict

_LISTED = 50  # At most this many problems of each kind are printed.
_HEADINGS = dict(
    labels='Labels that would mislead or end a job',
    unreadable='Cannot be loaded',
    wrong_size='Not the size that the annotations give',
    empty_box='Empty boxes',
    outlying_box='Boxes that reach outside the image',
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument('--world-size', type=positive_int, default=1, help='ranks in the job')
    parser.add_argument('--gpu-memory', help="of each GPU, as in 16GiB; by default this machine's")
    parser.add_argument(
        '--data', action='store_true', help='instead, try every sample and list what is wrong'
    )
    parser.add_argument('--json', action='store_true', help='print the answer as JSON')


def run(args: argparse.Namespace) -> int:
    if args.data:
        return _check_data(args)
    memory = None if args.gpu_memory is None else parse_size(args.gpu_memory, '--gpu-memory')
    if memory is not None and memory < MIB:
        raise ValueError(
            f'--gpu-memory {args.gpu_memory} is {memory} bytes: add a unit, as in 16GiB'
        )
    with redirect_stdout(sys.stderr):  # Datasets and loggers print as they load.
        config = load_config(args)
        import torch

        from mmext.check.verdict import check_job
        from mmext.monitor.probes import device

        # On a busy login node, threads that spin for one another are many times slower than one.
        if 'OMP_NUM_THREADS' not in os.environ:
            torch.set_num_threads(1)
        if memory is None and (probe := device.find_probe()):
            memory = probe.memory().total
        verdict = check_job(config, args.world_size, memory)
    if args.json:
        print(json.dumps(asdict(verdict), indent=2))
    else:
        _show(verdict)
    return 1 if verdict.fits is False else 0


def _show(verdict: 'Verdict') -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table('', '', box=None, show_header=False, pad_edge=False)
    table.columns[1].overflow = 'fold'
    table.add_row('steps an epoch', str(verdict.steps_per_epoch))
    table.add_row(
        'host memory',
        f'{format_size(verdict.cache_bytes)} of cache a machine, '
        f'{format_size(verdict.prefetch_bytes)} of batches a rank',
    )
    for mode, batch in verdict.worst_batches.items():
        table.add_row(
            f'worst {mode} batch',
            f'{"x".join(map(str, batch["shape"]))} ({batch["file"]}), {batch["boxes"]} boxes an '
            f'image: {format_size(batch["peak_tensor_bytes"])}',
        )
    parts = ', '.join(f'{name} {format_size(size)}' for name, size in verdict.parts.items())
    table.add_row('peak a GPU', f'{format_size(verdict.peak_tensor_bytes)}: {parts}')
    usual = format_size(verdict.usual_peak_bytes)
    table.add_row('usual peak', f'{usual}, in training on batches of one orientation')
    table.add_row('GPU size needed', format_size(verdict.needed_bytes))
    if verdict.gpu_memory is None:
        answer = 'There is no GPU here to compare with: give --gpu-memory.'
    else:
        table.add_row('largest batch', str(verdict.max_batch_size or 'none fits'))
        outcome = 'fits' if verdict.fits else "won't fit"
        answer = f'The job {outcome} in {format_size(verdict.gpu_memory)}.'
    print(verdict.split)
    Console(markup=False, emoji=False, highlight=False).print(table)
    print(verdict.left_out, answer, *verdict.advice, sep='\n')


def _check_data(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with redirect_stdout(sys.stderr):  # Datasets and loggers print as they load.
        config = load_config(args)
        from mmext.check.data_check import DataCheck

        check = DataCheck(config)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        # No thread refreshes the bar: a worker that was forked while it drew could inherit a lock.
        with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as bar:
            task = bar.add_task('Trying samples', total=len(check))
            problems = check.run(lambda count: bar.update(task, advance=count, refresh=True))
    if args.json:
        listed = [problem._asdict() for problem in problems]
        print(json.dumps(dict(samples=len(check), counts=check.counts, problems=listed), indent=2))
        return 1 if problems else 0
    for line in check.counts:
        print(line)
    counts = Counter(problem.kind for problem in problems)
    for kind in filter(counts.get, _HEADINGS):
        print(f'{_HEADINGS[kind]} ({counts[kind]:,}):')
        for problem in [problem for problem in problems if problem.kind == kind][:_LISTED]:
            print(f'  {problem.file}: {problem.evidence}')
        if counts[kind] > _LISTED:
            print(f'  and {counts[kind] - _LISTED:,} more, which --json lists')
    print(f'Tried {len(check):,} samples. Problems: {len(problems) or "none"}.')
    return 1 if problems else 0
