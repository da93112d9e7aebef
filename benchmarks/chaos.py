"""What faults cost a job, and what the guards cost a step. Usage: python -m benchmarks.chaos [PART...]

Both parts train configs/urban_trees.py on two ranks: set URBAN_TREES as docs/rasters.md says.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmext.dist.env import free_port
from mmext.monitor.records.run_records import RunRecords
from tests.support import faults
from tests.support.ranks import ROOT, run_ranks, wait_until
from tests.support.runs import On, build

from .common import main, table

CONFIG = ROOT / 'configs/urban_trees.py'
SEED, STEPS = 0, 480
STOPS = [
    (target, name)
    for target in ('the launcher', 'one rank', 'every process')
    for name in ('SIGTERM', 'SIGINT', 'SIGUSR1')
]
IN_A_SAVE = {'a kill inside a save': faults.die_within_save, 'a full disk': faults.fill_disk}
KILLS = [(target, 'SIGKILL') for target in ('one rank', 'one worker', 'every process')]
FAULTS = [*STOPS, *3 * KILLS, *3 * [(kind, '') for kind in IN_A_SAVE]]


@HOOKS.register_module(force=True)
class Witness(Hook):
    """On rank 0, lists the steps, and arms a fault that can only come from within."""

    priority = 'VERY_HIGH'

    def before_train(self, runner: Runner) -> None:
        self._write(runner, 'begin', runner.iter)

    def after_train_iter(self, runner: Runner, **_: object) -> None:
        self._write(runner, 'step', runner.iter + 1)
        if runner.rank == 0 and (armed := Path(runner.work_dir, 'armed')).exists():
            IN_A_SAVE[armed.read_text()](runner)
            armed.unlink()

    def _write(self, runner: Runner, event: str, step: int) -> None:
        if runner.rank == 0:
            with open(Path(runner.work_dir, 'events'), 'a') as file:
                print(event, step, file=file)


class Cost(NamedTuple):
    steps: int
    orphans: bool  # Whether a process outlived the launcher by three seconds.


class Job:
    """Is started again with --resume whenever it has ended, as a scheduler would."""

    def __init__(self, folder: Path, is_stock: bool, keep: int) -> None:
        self.folder, self._is_stock = folder, is_stock
        folder.mkdir()
        (folder / 'events').touch()
        config = Config.fromfile(CONFIG)
        config.custom_imports.imports.append('benchmarks.chaos')
        config.runner_type = 'Runner' if is_stock else 'ResilientRunner'
        config.custom_hooks = [dict(type='Witness')]
        config.default_hooks.checkpoint.update(interval=1, max_keep_ckpts=keep)
        config.dump(folder / 'job.py')
        self._start()

    def _start(self) -> None:
        words = ['mmext', 'train', self.folder / 'job.py', '--work-dir', self.folder, '--resume']
        if self._is_stock:  # Under torchrun alone, as mmdet's dist_train.sh runs it.
            ranks = '--nproc_per_node=2', f'--master_port={free_port()}', '--monitor_interval=0.1'
            words = ['torch.distributed.run', *ranks, '-m', '--', *words]
        else:
            words += ['--nproc', '2', '--max-restarts', '99']
        with open(self.folder / 'output', 'a') as output:
            command = [sys.executable, '-m', *map(str, words)]
            self._launcher = subprocess.Popen(command, stdout=output, stderr=output, cwd=ROOT)

    def _events(self) -> list[tuple[str, int]]:
        lines = (self.folder / 'events').read_text().split('\n')[:-1]
        return [(event, int(step)) for event, step in map(str.split, lines)]

    def suffer(self, step: int, target: str, name: str, rng: random.Random) -> Cost:
        wait_until(lambda: ('step', step) <= (self._events() or [('', 0)])[-1], 600)
        time.sleep(rng.uniform(0, 0.15))  # To any point of a step.
        launcher, seen = psutil.Process(self._launcher.pid), len(self._events())
        everyone, rank = launcher.children(recursive=True), launcher.children()[rng.randrange(2)]
        if target in IN_A_SAVE:
            (self.folder / 'arming').write_text(target)
            (self.folder / 'arming').rename(self.folder / 'armed')
        victims = {
            'the launcher': [launcher],
            'one rank': [rank],
            'one worker': rank.children()[:1],
            'every process': [launcher, *everyone],
        }
        for process in victims.get(target, ()):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.Signals[name])

        def has_begun() -> bool:
            return any(event == 'begin' for event, _ in self._events()[seen:])

        wait_until(lambda: has_begun() or self._launcher.poll() is not None, 300)
        orphans = []
        if not has_begun():
            time.sleep(3)
            orphans = [process for process in everyone if _kill_if_alive(process)]
            self._start()
            wait_until(lambda: has_begun() or self._launcher.poll() is not None, 300)
        if not has_begun():  # --resume has failed, so all that is left is to start afresh.
            (self.folder / 'last_checkpoint').unlink()
            self._start()
            wait_until(has_begun, 300)
        events = self._events()
        begin = next(n for n in range(seen, len(events)) if events[n][0] == 'begin')
        return Cost(events[begin - 1][1] - events[begin][1], bool(orphans))

    def finish(self) -> dict[str, torch.Tensor]:
        assert self._launcher.wait(900) == 0, (self.folder / 'output').read_text()[-3000:]
        return torch.load(self.folder / 'epoch_30.pth', weights_only=False)['state_dict']

    def abandon(self) -> None:
        launcher = psutil.Process(self._launcher.pid)
        for process in (*launcher.children(recursive=True), launcher):
            _kill_if_alive(process)


def _kill_if_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        if process.status() != psutil.STATUS_ZOMBIE:
            process.kill()
            return True
    return False


def _costs(folder: Path, is_stock: bool) -> tuple[dict[str, list[Cost]], str]:
    """The cost of each fault by its kind, and how the weights compare with an unbroken run's."""
    rng, costs = random.Random(SEED), defaultdict(list)
    unbroken = Job(folder / 'unbroken', is_stock, keep=3).finish()
    if not is_stock:
        print('Findings of the unbroken run:', RunRecords.load(folder / 'unbroken').findings)
    job, gap = Job(folder / 'broken', is_stock, keep=3), (STEPS - 40) // len(FAULTS)
    for number, (target, name) in enumerate(rng.sample(FAULTS, len(FAULTS))):
        signals = 'SIGKILL' if name == 'SIGKILL' else 'SIGTERM, SIGINT, SIGUSR1'
        cost = job.suffer(18 + number * gap + rng.randrange(gap - 2), target, name, rng)
        costs[f'{signals} to {target}' if name else target].append(cost)
    weights = job.finish()
    for number, kind in enumerate(IN_A_SAVE):
        job = Job(folder / f'keeps one {number}', is_stock, keep=1)
        costs[f'{kind}, at step 48 with max_keep_ckpts=1'].append(job.suffer(40, kind, '', rng))
        job.abandon()
    same = all(torch.equal(weights[name], unbroken[name]) for name in unbroken)
    return costs, 'the same, bit for bit' if same else 'differ'


def _cell(costs: list[Cost]) -> str:
    orphans = sum(cost.orphans for cost in costs)
    return ', '.join(str(cost.steps) for cost in costs) + f' ({orphans} left processes)' * bool(
        orphans
    )


def chaos() -> None:
    os.environ['OMP_NUM_THREADS'] = '1'
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as stocks:
        (our, our_weights), (stock, stock_weights) = map(_costs, map(Path, (ours, stocks)), (0, 1))
    rows = [[kind, _cell(stock[kind]), _cell(our[kind])] for kind in sorted(our)]
    table(
        f'Steps lost to each of {len(FAULTS)} faults in {STEPS} steps, with a checkpoint every 16',
        ['fault', 'stock Runner', 'ResilientRunner'],
        [*rows, ["final weights, against the unbroken run's", stock_weights, our_weights]],
    )


def _step_seconds(rank: int, folder: str, epochs: int) -> list[tuple[bool, float]]:
    """Whether each step was guarded, and its seconds. An epoch's first step is left out."""
    torch.set_num_threads(1)
    config = Config.fromfile(CONFIG).to_dict() | dict(log_level='ERROR')
    config |= dict.fromkeys(('val_dataloader', 'val_cfg', 'val_evaluator'))
    config['train_cfg'] = dict(by_epoch=True, max_epochs=epochs)
    config['param_scheduler'][0]['T_max'] = epochs
    config['default_hooks']['checkpoint'] = None
    config['resilience'] = dict(on_oom='raise')  # benchmarks/retry.py has the retry's cost.
    rng, guards, times, last = random.Random(SEED), [], [], [0.0]

    def toss_for_the_next(runner: Runner, batch_idx: int, **_: object) -> None:
        loop, now = runner.train_loop, time.perf_counter()
        if batch_idx and runner.epoch:
            times.append((loop.step_guards is not None, now - last[0]))
        guards[:] = guards or [loop.step_guards]
        loop.step_guards = guards[0] if rng.random() < 0.5 else None
        last[0] = now

    build(folder, config, [On(100, after_train_iter=toss_for_the_next)]).train()
    return times


def guards() -> None:
    with tempfile.TemporaryDirectory() as folder:
        times = run_ranks(_step_seconds, 2, folder, 200, timeout=3000)[0]
    guarded, seconds = np.array(times).T
    # The machine's speed drifts, so each step is compared with the 30 around it.
    drift = np.convolve(seconds, np.ones(31), 'same') / np.convolve(
        seconds > 0, np.ones(31), 'same'
    )
    on, off = ((seconds - drift)[guarded == state] for state in (1, 0))
    plain, draw = seconds[guarded == 0].mean(), np.random.default_rng(SEED).choice
    rows = []
    for average in (np.mean, np.median):
        resampled = [average(draw(on, len(on))) - average(draw(off, len(off))) for _ in range(2000)]
        # Each step is a part of its own drift, which hides a 31st of the cost.
        cost, margin = np.array([average(on) - average(off), 1.96 * np.std(resampled)]) * 31 / 30
        in_ms = f'{1000 * cost:.2f} ± {1000 * margin:.2f} ms'
        rows.append([average.__name__, in_ms, f'{cost / plain:.2%} ± {margin / plain:.2%}'])
    table(
        f'The guards, on a random half of {len(times):,} steps of {1000 * plain:.0f} ms: 95% intervals',
        ['', 'cost', 'share of a step'],
        rows,
    )


if __name__ == '__main__':
    main(chaos, guards)
