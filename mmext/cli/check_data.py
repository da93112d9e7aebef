"""`mmext check --data`."""

import argparse
import json
import sys
from collections import Counter
from contextlib import redirect_stdout

from .arguments import load_config

_LISTED = 50  # Of each kind.
_HEADINGS = dict(
    labels='Labels that would mislead or end a job',
    unreadable='Cannot be loaded',
    wrong_size='Not the size that the annotations give',
    empty_box='Empty boxes',
    outlying_box='Boxes that reach outside the image',
)


def run(args: argparse.Namespace) -> int:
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
