"""Write one small file with all that `mmext predict` needs."""

import argparse
from pathlib import Path

from mmext.core.sizes import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('checkpoint', help='a checkpoint, or a work folder for its best')
    add('-o', '--output', required=True, metavar='MODEL', help='the .pth file to write')
    add('--force', action='store_true', help='replace MODEL if it exists')


def run(args: argparse.Namespace) -> int:
    output = Path(args.output)
    if output.suffix != '.pth':
        raise ValueError(f'{output} must end in .pth')
    if output.exists() and not args.force:
        raise FileExistsError(f'{output} exists: choose another name, or replace it with --force')
    from mmext.evaluation.threshold import DEFAULT_SCORE_THR, Threshold
    from mmext.export.model_file import ModelFile

    model = ModelFile.open(args.checkpoint)
    if output.exists() and Path(model.path).exists() and output.samefile(model.path):
        raise ValueError(
            f'{output} is the checkpoint itself, which would be lost: choose another name'
        )
    output.parent.mkdir(parents=True, exist_ok=True)
    model.write(output)
    print(f'Wrote {output} ({format_size(output.stat().st_size)}) from {model.path}')
    print(f'Classes: {", ".join(model.classes)}')
    if threshold := Threshold.of(dict(meta=model.meta)):
        print(f'Score threshold: {threshold.score_thr:g}')
    elif model.values['default_scope'] != 'mmseg':
        print(f'Score threshold: {DEFAULT_SCORE_THR:g}, as no validation has found one')
    return 0
