"""Train a detector on small scenes through a stop, a NaN and a broken tile, and map a scene."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from .arguments import importing, positive_int
from .report import write_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', default='work_dirs/demo', help='where everything goes')
    parser.add_argument('--nproc', type=positive_int, default=2, help='ranks to train with')
    parser.add_argument('--epochs', type=positive_int, help='train shorter or longer')
    parser.add_argument(
        '--data-only', action='store_true', help='only make the scenes, their labels and a config'
    )


def run(args: argparse.Namespace) -> int:
    import torch

    from mmext.demo import add_faults, write_demo
    from mmext.demo.village import write_village

    work_dir = Path(args.work_dir).absolute()
    config = write_demo(work_dir, args.epochs)
    print(f'Made the scenes, their labels and the config {config}', flush=True)
    if args.data_only:
        write_village(work_dir / 'village')
        return 0

    env = dict(os.environ)
    if torch.cuda.device_count() < args.nproc:  # Ranks cannot share a GPU, but can share the CPU.
        env['CUDA_VISIBLE_DEVICES'] = ''
    train = [sys.executable, '-m', 'mmext', 'train', str(add_faults(config))]
    train += ['--nproc', str(args.nproc), '--work-dir', str(work_dir)]
    status = subprocess.run(train, env=env).returncode
    if status == 128 + signal.SIGTERM:
        print('\nThe job was pre-empted, as planned. Now it goes on with --resume.\n', flush=True)
        status = subprocess.run([*train, '--resume'], env=env).returncode
    if status:
        return status

    with importing(args):
        from mmext.inference.api import predict_scenes

    scene, output = work_dir / 'data/val/val_0.tif', work_dir / 'detections.gpkg'
    count = predict_scenes(config, work_dir, scene, output, picture=output.with_suffix('.png'))
    print('\nThe job has finished, through a broken tile, a NaN and a stop.')
    print(f'The report on it: {write_report(work_dir)}')
    print(f'{count} detections in a whole scene: {output}')
    print(f'A picture of them: {output.with_suffix(".png")}')
    return 0
