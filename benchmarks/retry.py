"""The retry of a step that runs out of memory. Usage: python -m benchmarks.retry [peak] [cost]"""

import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from mmengine.config import Config
from mmengine.runner import Runner

from mmext.compat.patches import Patches
from mmext.core.sizes import MIB
from mmext.engine.oom.retry import build_retry_parts
from mmext.engine.oom.training_retry import TrainingRetry
from mmext.engine.recovery.backups import BufferBackup
from tests.support.families import family_job, in_order, pictures
from tests.support.gpu import Allocations
from tests.support.mask_rcnn import STOCK_CONFIGS
from tests.support.ranks import run_ranks
from tests.support.runs import On, build

from .common import isolated, main, table

# The config, and a batch of its usual kind.
MODELS = {
    'ATSS R50': ('atss/atss_r50_fpn_1x_coco.py', 2, (800, 1333)),
    'Faster R-CNN R50': ('faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py', 2, (800, 1333)),
    'RTMDet-s': ('rtmdet/rtmdet_s_8xb32-300e_coco.py', 8, (640, 640)),
    'DETR R50': ('detr/detr_r50_8xb2-150e_coco.py', 2, (800, 1333)),
}
_BLOCK = 6  # Steps with the retry or without. The first pays for what a job does only once.


def _job(name: str, steps: int, batch: int, sides: tuple[int, int], **resilience: object) -> dict:
    stock = Config.fromfile(STOCK_CONFIGS / name)
    stock.model.backbone.init_cfg = None
    stock.optim_wrapper.optimizer.lr = 0
    return family_job(
        'atss',
        steps,
        model=stock.model.to_dict(),
        optim_wrapper=stock.optim_wrapper.to_dict(),
        train_dataloader=in_order(pictures(batch, sides, boxes=7), batch_size=batch),
        resilience=dict(hooks=False, **resilience),
        log_level='CRITICAL',
    )


def _peaks(name: str, batch: int, sides: tuple[int, int]) -> list[str]:
    """Step 2 is whole. Step 3 runs out in the forward pass, and step 4 in the backward pass."""
    attempts, seconds = [], []
    with tempfile.TemporaryDirectory() as folder, Allocations() as device:

        def attempt(train_step, *args, **kwargs):
            device.allocations.clear()
            device.fail_at = None
            if len(attempts) in (2, 5):  # A failed forward pass is repeated twice.
                part = 'forward' if len(attempts) == 2 else 'backward'
                device.fail_at = part, attempts[1][1][part] // 2
            device.reset_peak()
            try:
                return train_step(*args, **kwargs)
            finally:
                attempts.append((device.peak(), device.allocations.copy()))

        clock = On(
            before_train_iter=lambda *_, **__: seconds.append(-time.perf_counter()),
            after_train_iter=lambda *_, **__: seconds.append(seconds.pop() + time.perf_counter()),
        )
        runner = build(folder, _job(name, 4, batch, sides), [clock])
        runner.model.train_step = partial(attempt, runner.model.train_step)
        runner.train()
    _, whole, _, check, forward, _, backward = (peak for peak, _ in attempts)
    retry = max(check, forward, backward)
    return [
        f'{batch} x {sides[1]} x {sides[0]}',
        f'{whole / MIB:,.0f} MiB',
        f'{retry / MIB:,.0f} MiB ({retry / whole:.2f}x)',
        f'{seconds[1]:.1f} s',
        *(f'{failed / seconds[1]:.1f}x' for failed in seconds[2:]),
    ]


def peak() -> None:
    rows = [[title, *isolated(_peaks, *model)] for title, model in MODELS.items()]
    header = ['model', 'batch', "step's peak", "retry's peak", 'step', 'forward', 'backward']
    table('Tensor bytes with the weights, and the time of a step with its retry', header, rows)


def _retry(runner: Runner, patches: Patches) -> TrainingRetry:
    # The guard against bad steps copies the buffers, with the retry or without.
    no_buffers = BufferBackup(torch.nn.Module())
    parts = build_retry_parts(runner, patches, None)
    return TrainingRetry(runner, patches, *parts, no_buffers, SimpleNamespace(skips=False))


def _step_seconds(rank: int, folder: str, name: str, steps: int) -> list[tuple[bool, float, float]]:
    """For each step: whether the retry stood by, its seconds, and those outside the model's step."""
    torch.set_num_threads(1)
    runner = build(
        Path(folder), _job(name, steps, 2, (64, 96), on_oom='raise', on_non_finite='raise')
    )
    # One block of each pair has the retry.
    pairs = np.tile([True, False], (steps // _BLOCK // 2, 1))
    order = np.random.default_rng(0).permuted(pairs, axis=1).ravel()
    standing_by = Patches()
    loop, inner, times = runner.train_loop, [], []

    def timed(train_step, *args, **kwargs):
        start = time.perf_counter()
        outputs = train_step(*args, **kwargs)
        inner.append(time.perf_counter() - start)
        return outputs

    def around_step(step, *args):
        block, place = divmod(runner.iter, _BLOCK)
        if not place:
            standing_by.close()
            loop.step_guards.retry = _retry(runner, standing_by) if order[block] else None
        torch.distributed.barrier()
        start = time.perf_counter()
        step(*args)
        seconds = time.perf_counter() - start
        if place and block >= 2:
            times.append((order[block], seconds, seconds - inner[-1]))

    runner.model.train_step = partial(timed, runner.model.train_step)
    with Patches() as patches, standing_by:
        patches.wrap(loop, 'run_iter', around_step)
        runner.train()
    return times


def cost() -> None:
    rows, draw = [], np.random.default_rng(0).choice
    for title, (name, *_) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            times = np.array(
                run_ranks(_step_seconds, 2, folder, name, 82 * _BLOCK, timeout=3000)[0]
            )
        on, off = (times[times[:, 0] == state, 1:] for state in (1, 0))
        plain, (whole, outside) = np.median(off[:, 0]), (on - off).T
        blocks = whole.reshape(-1, _BLOCK - 1)  # A block's steps share the machine's slow spells.
        margin = 1.96 * np.std([np.median(draw(blocks, len(blocks))) for _ in range(2000)])
        rows.append(
            [
                title,
                f'{1000 * plain:.0f} ms',
                f'{np.median(whole) / plain:+.2%} ± {margin / plain:.2%}',
                f'{1000 * np.median(outside):.2f} ms ({np.median(outside) / plain:.2%})',
            ]
        )
    header = ['model', 'step', 'cost', "of it, outside the model's step"]
    table(
        'A step that does not fail, on 2 ranks: medians of 200 pairs, 95% intervals', header, rows
    )


if __name__ == '__main__':
    main(peak, cost)
