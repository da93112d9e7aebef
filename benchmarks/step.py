"""A training step under the stock Runner and under mmext. Usage: python -m benchmarks.step PART...

`counts` needs the simulated GPU, and `gpu` a real or a simulated one.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import mmext  # noqa: F401  (Before mmdet, which may need mmext's operators.)
from tests.support.gpu import IS_SIMULATED
from tests.support.runs import skip_mmengines_waits
from tests.support.shapes import DINO, THE_LINE, stock_loader, write_photos
from tests.support.stock_steps import count_step, step_job, thin_rtmdet, time_steps
from tests.support.zoo import CLASSES, narrow

from .common import alternate, main, spread, table

PARTS = 'to the device', 'features', 'head and loss', 'backward', 'optimizer', 'EMA', 'other'
RUNNERS = {'stock Runner': {}, 'mmext': dict(runner_type='ResilientRunner')}
WITHOUT = dict(runner_type='ResilientRunner', resilience=dict(fast_step=False))


def counts() -> None:
    """DINO needs more pixels than queries. Larger images would only add to the stock assigners."""
    rows = []
    for name, side in (('RTMDet', 128), ('YOLOX', 128), ('DINO', 256), ('ATSS', 128)):
        stock = None
        for runner, options in RUNNERS.items():
            with tempfile.TemporaryDirectory() as folder:
                launches, waits = count_step(folder, step_job(name, side, 3, **options))
            stock = stock or (launches.total(), waits)
            totals = zip((launches.total(), waits), stock, strict=True)
            shares = (f'{own:,}' + f' ({own / its:.3f})' * bool(options) for own, its in totals)
            rows.append([name, runner, *(f'{launches[part]:,}' for part in PARTS), *shares])
    table('One step, with 20 boxes an image', ['model', '', *PARTS, 'launches', 'waits'], rows)


def _seconds(config: dict, warm_up: int, middle: Callable) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        return dict(step=middle(time_steps(folder, config, warm_up)))


def _row(config: dict, runners: dict, warm_up: int = 3, middle: Callable = np.median) -> list[str]:
    """The stock Runner's step, and how many times as fast each of the others is."""
    timed = {k: partial(_seconds, config | own, warm_up, middle) for k, own in runners.items()}
    runs = alternate(timed)
    stock, *others = (own['step'] for own in runs.values())
    return [spread(1000 * stock), *(spread(stock / own, 2, 'x') for own in others)]


def host() -> None:
    jobs = {
        'RTMDet-tiny': step_job('RTMDet', 32, 14),
        'thin': thin_rtmdet(step_job('RTMDet', 32, 14)),
    }
    rows = [[name, *_row(config, RUNNERS)] for name, config in jobs.items()]
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'
    table(f'32 images of 32 px, {device}', ['model', 'stock step, ms', 'mmext is'], rows)


def _gpu_job(name: str, side: int) -> dict:
    """The simulated GPU takes small models, only to show that the benchmark runs."""
    if not IS_SIMULATED:
        return step_job(name, side, 16)
    narrow((config := step_job(name, 64, 2))['model'])
    config['train_dataloader']['dataset']['classes'] = len(CLASSES)
    return config


def gpu() -> None:
    """At the configs' own sizes."""
    runners = {'stock': {}, 'without': WITHOUT, 'with': RUNNERS['mmext']}
    sides, warm_up = dict(RTMDet=640, YOLOX=640, DINO=896), 0 if IS_SIMULATED else 3
    rows = [[name, *_row(_gpu_job(name, n), runners, warm_up), ''] for name, n in sides.items()]
    with tempfile.TemporaryDirectory() as folder:
        write_photos(photos := Path(folder, 'photos'), 20 if IS_SIMULATED else 2000)
        loader = stock_loader(DINO, photos, shrink=8 if IS_SIMULATED else 1) | dict(num_workers=2)
        length = dict(by_epoch=False, max_iters=2 if IS_SIMULATED else 40)
        config = _gpu_job('DINO', 0) | dict(train_dataloader=loader, train_cfg=length)
        config.update(param_scheduler=None, log_processor=dict(by_epoch=False))
        runners['buckets'] = RUNNERS['mmext'] | dict(train_dataloader=loader | THE_LINE)
        rows.append(['DINO with its pipeline', *_row(config, runners, warm_up, np.mean)])
    header = ['model', 'stock step, ms', 'fast_step=False', 'mmext', 'and SizeBucketBatchSampler']
    table(f'One {torch.cuda.get_device_name()}: how many times as fast', header, rows)


if __name__ == '__main__':
    skip_mmengines_waits()
    main(counts, host, gpu)
