"""Real configs through every fault, and healthy runs. Usage: python -m benchmarks.faults [PART...]

FAMILIES names some of the zoo's, with commas. `healthy` needs URBAN_TREES, as docs/rasters.md says.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.runner import Runner

from mmext.monitor.records.run_records import RunRecords
from tests.engine.jobs import STEPS, job, saving
from tests.support.faults import in_step, with_faults
from tests.support.ordeal import FAULTS, through_every_fault
from tests.support.ranks import ROOT, run_ranks
from tests.support.runs import On, build
from tests.support.zoo import ZOO, zoo_job

from .common import main, table

HEALTHY = 'Faster R-CNN', 'RetinaNet', 'TOOD', 'RTMDet', 'YOLOX', 'DINO'
EPOCHS, EPOCH, MANY = 20, 8, 20_000


def zoo() -> None:
    """On two ranks, or on one if there is just one GPU. JOBS of them run at a time."""
    names = os.environ['FAMILIES'].split(',') if 'FAMILIES' in os.environ else list(ZOO)
    ranks = min(2, torch.cuda.device_count() or 2)

    def row(name: str) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            try:
                passed = through_every_fault(name, Path(folder), ranks)
            except AssertionError as error:  # A command has ended with another status.
                print(name, error, file=sys.stderr)
                passed = dict.fromkeys(FAULTS, False)
        cells = [name, *('yes' if passed[fault] else '**no**' for fault in FAULTS)]
        print(*cells, file=sys.stderr, flush=True)
        return cells

    with ThreadPoolExecutor(int(os.environ.get('JOBS', 1))) as threads:
        rows = list(threads.map(row, names))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else 'the CPU'
    table(f'{ranks} ranks on {device}', ['model', *FAULTS], rows)


def _weights(rank: int, folder: Path, config: dict) -> dict:
    torch.set_num_threads(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return {
        name: t.numpy().tobytes() for name, t in build(folder, config).train().state_dict().items()
    }


def _variants(config: dict, steps: int) -> dict[str, dict]:
    """All have a warm-up. RTMDet and YOLOX also change their pipeline, and YOLOX its loss."""
    warm_up, rest = config['param_scheduler'][0], dict(by_epoch=False, begin=steps // 10)
    restarts = dict(
        type='CosineRestartLR', periods=[steps // 3] * 3, restart_weights=[1] * 3, eta_min=0
    )
    return {
        'as it is': config,
        'a hard batch': with_faults(config, in_step('with_loss_times', steps // 2, factor=50)),
        'restarts of the schedule': config
        | dict(param_scheduler=[dict(warm_up, end=steps // 10), restarts | rest]),
    }


def _compare(folder: Path, config: dict) -> list:
    config = config | dict(resilience=dict(seed_steps=False), runner_type='ResilientRunner')
    stock = {key: value for key, value in config.items() if key != 'runner_type'}
    with ThreadPoolExecutor(2) as threads:
        jobs = [(folder / 'ours', config), (folder / 'stock', stock)]
        ours, theirs = threads.map(lambda one: run_ranks(_weights, 1, *one, timeout=1800), jobs)
    records = RunRecords.load(folder / 'ours')
    losses = [record['loss'] for record in records.curve if 'loss' in record]
    rollbacks = sum(finding['kind'] == 'diverged' for finding in records.findings)
    course = f'{losses[0]:.3g}, {max(losses):.3g}, {losses[-1]:.3g}'
    return [records.curve[-1]['step'], course, rollbacks, 'yes' if ours == theirs else '**no**']


def healthy() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {}
        for name in HEALTHY:
            config = zoo_job(name, Path(scratch, name), 4 * EPOCH, EPOCHS, ranks=1)
            jobs |= {(name, what): one for what, one in _variants(config, EPOCHS * EPOCH).items()}
        trees = Config.fromfile(ROOT / 'configs/urban_trees.py').to_dict()
        for seed in (0, 1):
            jobs['urban trees', f'seed {seed}'] = trees | dict(randomness=dict(seed=seed))
        for number, (names, config) in enumerate(jobs.items()):
            rows.append([*names, *_compare(Path(scratch, str(number)), config)])
            print(*rows[-1], file=sys.stderr, flush=True)
    header = [
        'model',
        'run',
        'steps',
        'loss: first, highest, last',
        'rollbacks',
        "the stock Runner's weights",
    ]
    table('Healthy runs', header, rows)


def _seconds_of_steps(rank: int, folder: Path, has_findings: bool) -> list[float]:
    torch.set_num_threads(1)
    config, times = (
        saving(job(STEPS | dict(max_iters=MANY), model=dict(type='FragileNet'), resilience={})),
        [],
    )

    def look(runner: Runner, **_: object) -> None:
        runner.model.spoil = 'term' if has_findings and runner.iter % 2 else None
        times.append(time.perf_counter())

    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    build(folder, config, [On(before_train_iter=look)]).train()
    return [(times[first + 1999] - times[first]) / 1999 for first in (200, MANY - 2000)]


def findings() -> None:
    rows = []
    for name, has_findings in dict(none=False, every_second_step=True).items():
        with tempfile.TemporaryDirectory() as folder:
            ((early, late),) = run_ranks(
                _seconds_of_steps, 1, Path(folder), has_findings, timeout=900
            )
        rows.append(
            [
                name.replace('_', ' '),
                f'{early * 1e3:.2f} ms',
                f'{late * 1e3:.2f} ms',
                f'{late / early:.2f}x',
            ]
        )
    table(
        f'A step of a toy, early and late in {MANY:,}',
        ['findings', 'early', 'late', 'growth'],
        rows,
    )


if __name__ == '__main__':
    main(zoo, healthy, findings)
