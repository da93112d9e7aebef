"""What ResilientRunner costs, hooks aside. Usage: python -m benchmarks.runner [PART...]"""

import tempfile
import time
from itertools import product

import numpy as np
import torch

from tests.support.ranks import run_ranks
from tests.support.runs import On, build, plain_config

from .common import main, table

STEPS, WARM_UP, RUNS = 1200, 200, 9
RUNNERS = dict(
    stock={}, resilient=dict(runner_type='ResilientRunner', resilience=dict(hooks=False))
)


def _step_seconds(rank: int, folder: str, runner: str, by_epoch: bool, loader: dict) -> np.ndarray:
    """On the clock, and in CPU time of the thread that trains.

    The model and the samples do next to nothing, so that the runner stands out.
    """
    torch.set_num_threads(1)
    size = STEPS * loader['batch_size']
    config = plain_config([], size, side=4, width=1, log_level='ERROR', **RUNNERS[runner])
    config |= dict.fromkeys(('val_dataloader', 'val_cfg', 'val_evaluator'))
    config['train_dataloader'] |= loader
    config['log_processor'] = dict(by_epoch=by_epoch)
    if not by_epoch:
        config['train_cfg'] = dict(by_epoch=False, max_iters=STEPS)
    times = []
    clock = On(
        before_train_iter=lambda *_, **__: times.append((time.perf_counter(), time.thread_time()))
    )
    build(folder, config, [clock]).train()
    return np.subtract(times[-1], times[WARM_UP]) / (len(times) - 1 - WARM_UP)


def _row(by_epoch: bool, batch_size: int, workers: int) -> list:
    loader = dict(batch_size=batch_size, num_workers=workers)
    with tempfile.TemporaryDirectory() as folder:
        pairs = [
            [run_ranks(_step_seconds, 1, folder, runner, by_epoch, loader)[0] for runner in RUNNERS]
            for _ in range(RUNS)
        ]
    clock, cpu = 1000 * np.moveaxis(pairs, -1, 0)
    stock, ours = np.median(clock, axis=0)
    costs = (np.percentile(np.diff(times), (50, 25, 75)) for times in (clock, cpu))
    return [
        *('epoch' if by_epoch else 'iteration', batch_size, workers),
        *(f'{stock:.2f} ms', f'{ours / stock:.2f}x'),
        *('{:.2f} ms ({:.2f} to {:.2f})'.format(*cost) for cost in costs),
    ]


def step() -> None:
    table(
        f'A step, mean over {STEPS - WARM_UP:,}: median and middle half of {RUNS} alternating pairs',
        ['loop', 'batch', 'workers', 'stock Runner', 'ResilientRunner', 'cost', 'cost in CPU time'],
        [_row(*case) for case in product((True, False), (2, 16), (0, 1))],
    )


if __name__ == '__main__':
    main(step)
