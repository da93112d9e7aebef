"""A training step under the stock Runner and under mmext. Usage: python -m benchmarks.step PART...

`counts` needs the simulated GPU, and `gpu` a real or a simulated one.
"""

import tempfile
from functools import partial

import numpy as np
import torch

import mmext  # noqa: F401  (Before mmdet, which may need mmext's operators.)
from tests.support.gpu import IS_SIMULATED
from tests.support.runs import skip_mmengines_waits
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


def _seconds(config: dict, warm_up: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        return dict(step=np.median(time_steps(folder, config, warm_up)))


def _row(config: dict, runners: dict, warm_up: int = 3) -> list[str]:
    """The stock Runner's step, and how many times as fast each of the others is."""
    runs = alternate({k: partial(_seconds, config | own, warm_up) for k, own in runners.items()})
    stock, *others = (own['step'] for own in runs.values())
    return [spread(1000 * stock), *(spread(stock / own, 2, 'x') for own in others)]


def host() -> None:
    jobs = {
        'RTMDet-tiny': step_job('RTMDet', 32, 14),
        'a sixth as wide': thin_rtmdet(step_job('RTMDet', 32, 14)),
    }
    rows = [[name, *_row(config, RUNNERS)] for name, config in jobs.items()]
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'
    table(f'32 images of 32 px, {device}', ['model', 'stock step, ms', 'mmext is'], rows)


def gpu() -> None:
    """At the configs' own sizes. The simulated GPU takes small models, to show that this runs."""
    runners, rows = {'stock': {}, 'without': WITHOUT, 'with': RUNNERS['mmext']}, []
    for name, side in (('RTMDet', 640), ('YOLOX', 640), ('DINO', 896)):
        config = step_job(name, side, 16)
        if IS_SIMULATED:
            narrow((config := step_job(name, 64, 2))['model'])
            config['train_dataloader']['dataset']['classes'] = len(CLASSES)
        rows.append([name, *_row(config, runners, warm_up=0 if IS_SIMULATED else 3)])
    header = ['model', 'stock step, ms', 'mmext with fast_step=False', 'mmext']
    table(f'One {torch.cuda.get_device_name()}', header, rows)


if __name__ == '__main__':
    skip_mmengines_waits()
    main(counts, host, gpu)
