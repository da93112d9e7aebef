"""What the hooks and the report cost. Usage: python -m benchmarks.hooks [PART...]"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from mmext.cli.report import write_report
from mmext.core.sizes import MIB
from mmext.monitor.probes import device
from mmext.monitor.records import record_files
from tests.support.detectors import detector_config
from tests.support.gpu import FakeProbe
from tests.support.ranks import ROOT, run_ranks
from tests.support.runs import On, build

from .common import main, table, timed

NAMES = ('GPUMemory', 'HostMemory', 'OOMReport', 'PhaseTimer', 'HangWatchdog')
HOOKS = dict(custom_hooks=[dict(type=f'{name}Hook') for name in NAMES])
ADDED = {'the five hooks': HOOKS, 'hooks and guards': dict(runner_type='ResilientRunner')}
ROUNDS = 30


def _train(rank: int, folder: str, added: dict, steps: int) -> tuple[float, list[int]]:
    """mmdet's batches through a model that does next to nothing, so that what is added stands out."""
    device.find_probe = FakeProbe
    torch.set_num_threads(1)  # As under torchrun. More would spin on the other rank's core.
    config = detector_config((1000, 1000), loader=dict(batch_size=2), log_level='WARNING')
    config.update(model=dict(type='PlainNet', width=1), log_processor=dict(by_epoch=False))
    config['train_cfg'] = dict(type='ResumableIterBasedTrainLoop', max_iters=steps)
    config['default_hooks']['logger'] = dict(type='LoggerHook', interval=50)
    config['optim_wrapper']['optimizer']['lr'] = (
        0  # Or its loss would collapse, and be rolled back.
    )
    for source in config['train_dataloader']['dataset']['datasets']:
        source['sides'] = (8, 8)
    times, memory = [], []

    def watch(runner: object, batch_idx: int, data_batch: dict) -> None:
        data_batch['inputs'] = [image.to(torch.float32) for image in data_batch['inputs']]
        if batch_idx % (steps // 10) == 0 and batch_idx:
            times.append(time.perf_counter())
            memory.append(psutil.Process().memory_info().rss)

    build(folder, config | added, [On(before_train_iter=watch)]).train()
    return (times[-1] - times[0]) / (0.8 * steps), memory


def _run(ranks: int, hooks: bool, steps: int) -> tuple[float, list[int]]:
    with tempfile.TemporaryDirectory() as folder:
        return run_ranks(_train, ranks, folder, HOOKS if hooks else {}, steps, timeout=3000)[0]


def _rounds(rank: int) -> np.ndarray:
    """Short runs, since the machine's speed drifts by more than the cost within seconds."""
    kinds = list(enumerate([{}, *ADDED.values()]))
    seconds = np.empty((ROUNDS, len(kinds)))
    for number in range(ROUNDS):
        for kind, added in kinds[:: (-1) ** number]:
            with tempfile.TemporaryDirectory() as folder:
                seconds[number, kind] = _train(rank, folder, added, 500)[0]
    return seconds


def overhead() -> None:
    rows = []
    for ranks in (1, 2):
        stock, *others = 1000 * run_ranks(_rounds, ranks, timeout=3000)[0].T
        cells = []
        for costs in others - stock:
            medians = np.median(np.random.default_rng(0).choice(costs, (2000, ROUNDS)), axis=1)
            low, high = np.percentile(medians, (2.5, 97.5))
            cells.append(f'{np.median(costs):.2f} ms ({low:.2f} to {high:.2f})')
        rows.append([ranks, f'{np.median(stock):.2f} ms', *cells])
    title = f'What a step costs more: the median of {ROUNDS} rounds, and its 95% interval'
    table(title, ['ranks', 'stock Runner', *ADDED], rows)


def memory() -> None:
    rows = []
    for hooks in (False, True):
        sizes = _run(1, hooks, 100_000)[1]
        rows.append(
            [
                'all five' if hooks else 'none',
                *(f'{(sizes[i] - sizes[0]) / MIB:+.1f} MiB' for i in (2, 4, 8)),
            ]
        )
    table(
        'Resident memory in a run of 100,000 steps, over that at step 10,000',
        ['hooks', 'step 30,000', '50,000', '90,000'],
        rows,
    )


def write_long_run(folder: Path, ranks: int, steps: int) -> None:
    """Records as often as the hooks write them by default, made from a real run's."""
    (real,) = ROOT.glob('tests/monitor/format_1/*/mmext')
    rng = np.random.default_rng(0)
    for channel, interval in (('gpu_memory', 50), ('host_memory', 50), ('phases', 5000)):
        record = record_files.read(real, channel)[0][0]
        for rank in range(ranks):
            path = record_files.record_file(folder / 'run/mmext', channel, rank)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open('w') as file:
                for step in range(interval, steps + 1, interval):
                    record.update(rank=rank, step=step)
                    if channel == 'gpu_memory':
                        record['peak'] = int(rng.normal(2000, 20) * MIB)
                    print(json.dumps(record, separators=(',', ':')), file=file)


def report() -> None:
    rows = []
    for ranks, steps in ((8, 1_000_000), (64, 1_000_000)):
        with tempfile.TemporaryDirectory() as name:
            write_long_run(Path(name), ranks, steps)
            page = Path(name, 'page.html')
            seconds = timed(lambda name=name, page=page: write_report(Path(name), page))
            rows.append(
                [ranks, f'{steps:,}', f'{seconds:.1f} s', f'{page.stat().st_size / 1024:.0f} KiB']
            )
    table('mmext report', ['ranks', 'steps', 'time', 'page'], rows)


if __name__ == '__main__':
    main(overhead, memory, report)
