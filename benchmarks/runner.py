"""What ResilientRunner costs, hooks aside. Usage: python -m benchmarks.runner [PART...]"""

import tempfile
import time

import numpy as np
import torch

from tests.support.ranks import run_ranks
from tests.support.runs import On, build, plain_config

from .common import main, table

STEPS, WARM_UP, RUNS = 2000, 200, 9
RUNNERS = dict(
    stock={}, resilient=dict(runner_type='ResilientRunner', resilience=dict(hooks=False))
)


def _step_seconds(rank: int, folder: str, runner: str, by_epoch: bool, loader: dict) -> float:
    """A model and samples that do next to nothing, so that the runner stands out."""
    torch.set_num_threads(1)
    size = STEPS * loader['batch_size']
    config = plain_config([], size, side=4, width=1, log_level='ERROR', **RUNNERS[runner])
    config |= dict.fromkeys(('val_dataloader', 'val_cfg', 'val_evaluator'))
    config['train_dataloader'] |= loader
    config['log_processor'] = dict(by_epoch=by_epoch)
    if not by_epoch:
        config['train_cfg'] = dict(by_epoch=False, max_iters=STEPS)
    times = []
    clock = On(before_train_iter=lambda *_, **__: times.append(time.perf_counter()))
    build(folder, config, [clock]).train()
    return (times[-1] - times[WARM_UP]) / (len(times) - 1 - WARM_UP)


def step() -> None:
    rows = []
    for by_epoch in (True, False):
        for batch_size, workers in ((2, 0), (2, 1), (16, 0), (16, 1)):
            loader = dict(batch_size=batch_size, num_workers=workers)
            with tempfile.TemporaryDirectory() as folder:
                runs = 1000 * np.array(
                    [
                        [
                            run_ranks(_step_seconds, 1, folder, r, by_epoch, loader)[0]
                            for r in RUNNERS
                        ]
                        for _ in range(RUNS)
                    ]
                )
            (stock, ours), costs = np.median(runs, axis=0), np.diff(runs).ravel()
            rows.append(
                [
                    *('epoch' if by_epoch else 'iteration', batch_size, workers),
                    *(f'{stock:.2f} ms', f'{ours / stock:.2f}x', f'{np.median(costs):.2f} ms'),
                    '{:.2f} to {:.2f} ms'.format(*np.percentile(costs, (25, 75))),
                ]
            )
    header = ['loop', 'batch', 'workers', 'stock Runner', 'ResilientRunner', 'cost', 'middle half']
    table(
        f'A step, mean over {STEPS - WARM_UP:,} and median of {RUNS} alternating pairs',
        header,
        rows,
    )


if __name__ == '__main__':
    main(step)
