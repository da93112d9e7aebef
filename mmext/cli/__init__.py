"""The ``mmext`` command: one module a subcommand, and the only code that prints or exits.

The modules import torch and mm* inside ``run``, after the GPUs have been chosen.
"""

import argparse
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from mmext.core.errors import naming_missing_packages
from mmext.core.tokens import without_tokens
from mmext.core.version import __version__

from .launch import run_rank

_COMMANDS = ('demo', 'init', 'train', 'test', 'check', 'browse', 'export', 'predict', 'report')


def main(argv: Sequence[str] | None = None) -> int:
    is_program = argv is None
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser('mmext', description='Train, check and run detectors.')
    parser.add_argument('--version', action='version', version=__version__)
    parser.add_argument('--traceback', action='store_true', help='show where an error came from')
    commands = parser.add_subparsers(dest='command', required=True)
    for name in _COMMANDS:
        module = import_module(f'{__name__}.{name}')
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    args.argv, args.job_started, args.is_program = argv, False, is_program
    try:
        with naming_missing_packages(f'mmext {args.command}'):
            return run_rank(args)
    except Exception as error:
        # Once a job runs, an error may well be in the user's own code.
        is_plain = isinstance(error, ImportError | OSError | ValueError) and not args.job_started
        if is_plain and not args.traceback:
            print(without_tokens(f'mmext {args.command}: {error}'), file=sys.stderr)
        elif args.command == 'check':  # Its status 1 is an answer, so a crash must not give that.
            traceback.print_exc()
        else:
            raise
        return 2
