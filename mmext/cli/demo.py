"""Make small scenes, train a detector on them with two ranks, evaluate it, and predict."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from .config import positive_int
from .report import write_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--work-dir', default='work_dirs/demo', help='where everything goes')
    parser.add_argument('--nproc', type=positive_int, default=2, help='ranks to train with')
    parser.add_argument('--epochs', type=positive_int, help='train shorter or longer')


def run(args: argparse.Namespace) -> int:
    import torch

    from mmext.demo import write_demo

    work_dir = Path(args.work_dir).absolute()
    config = write_demo(work_dir, args.epochs)
    print(f'Made the scenes, their labels and the config {config}', flush=True)

    env = dict(os.environ)
    if torch.cuda.device_count() < args.nproc:  # Ranks cannot share a GPU, but can share the CPU.
        env['CUDA_VISIBLE_DEVICES'] = ''
    train = ['train', str(config), '--nproc', str(args.nproc), '--work-dir', str(work_dir)]
    if status := subprocess.run([sys.executable, '-m', 'mmext', *train], env=env).returncode:
        return status

    from mmext.mapping.predict import predict_scenes
    from mmext.raster.pictures import draw_detections

    checkpoint = (work_dir / 'last_checkpoint').read_text().strip()
    scene, output = str(work_dir / 'data/val/val_0.tif'), work_dir / 'detections.gpkg'
    count = predict_scenes(config, checkpoint, scene, output)
    draw_detections(scene, output, output.with_suffix('.png'))
    print(f'\n{count} detections in a whole scene: {output}')
    print(f'A picture of them: {output.with_suffix(".png")}')
    print(f'The report on the run: {write_report(work_dir)}')
    return 0
