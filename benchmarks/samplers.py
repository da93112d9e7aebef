"""mmext's samplers beside mmdet's. Usage: python -m benchmarks.samplers [PART...]"""

import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import torch
from mmdet.datasets import BaseDetDataset, ConcatDataset
from mmdet.datasets import samplers as stock

import mmext
from tests.support.detectors import detector_config
from tests.support.ranks import as_rank
from tests.support.runs import On, build

from .common import isolated, main, peak_rss, table, timed

# Detic's settings.
RATIO, BATCH = [1, 4], [8, 32]


class Images(BaseDetDataset):
    """Records like COCO's: seven boxes an image, and three images in ten are portrait."""

    def __init__(self, size: int) -> None:
        self.portrait = np.random.default_rng(size).random(size) < 0.3
        super().__init__()

    def load_data_list(self) -> list[dict]:
        boxes = [
            dict(bbox=[0.5, 1.5, 20.5, i + 9.5], bbox_label=i, ignore_flag=0) for i in range(7)
        ]
        return [dict(width=480 if p else 800, height=640, instances=boxes) for p in self.portrait]


class KnownSizes:
    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def image_sizes(self) -> np.ndarray:
        sizes = np.ones((self.size, 2), np.uint8)
        sizes[:, 1] += np.random.default_rng(0).integers(10, size=self.size, dtype=np.uint8) < 3
        return sizes


def sampler_of(package: Any, dataset: Any) -> Any:
    base = package.MultiDataSampler(dataset, RATIO, seed=0)
    return package.MultiDataAspectRatioBatchSampler(base, BATCH, 2)


def hundred_thousand() -> ConcatDataset:
    return ConcatDataset([Images(20_000), Images(80_000)])


def lost() -> None:
    dataset = hundred_thousand()

    def rows() -> Iterator[list]:
        for world in (4, 64, 1024):
            sizes = []
            for rank in range(world):
                with as_rank(rank, world):
                    sizes.append([len(batch) for batch in sampler_of(stock, dataset)])
            with as_rank(0, world):
                sampler = sampler_of(mmext, dataset)
            plan, counts = sampler.plan(), [len(own) for own in sizes]
            kept = [
                sum(map(sum, sizes)),
                sum(sum(own[: min(counts)]) for own in sizes),
                sum(len(batch) for rank in range(world) for batch in plan.batches(rank)),
            ]
            shares = [f'{1 - draws / sampler.sampler.total_size:.2%}' for draws in kept]
            yield [world, f'{min(counts)} to {max(counts)}', *shares, len(sampler)]

    header = ['ranks', "mmdet's batches a rank", 'mmdet (hangs)', 'cut by all_reduce', 'mmext']
    table('Draws lost in an epoch of 100,000', [*header, "mmext's batches a rank"], rows())


def cost() -> None:
    def epoch(sampler: Any) -> None:
        for _ in sampler:
            len(sampler), len(sampler)  # As LoggerHook asks after each step.

    dataset, seconds = hundred_thousand(), {}
    for package in (stock, mmext):
        start = time.perf_counter()
        with as_rank(0, 8):
            sampler = sampler_of(package, dataset)
        seconds[package] = (time.perf_counter() - start, timed(lambda s=sampler: epoch(s)))
    rows = [
        [
            name,
            *(f'{s:.3g} s' for s in seconds[package]),
            f'{seconds[stock][1] / seconds[package][1]:,.0f}x',
        ]
        for name, package in (('mmdet', stock), ('mmext', mmext))
    ]
    header = ['sampler', 'construction, once', 'an epoch', 'epoch against mmdet']
    table("One rank's time in the sampler: 100,000 images, 8 ranks", header, rows)


def _plan(size: int, base: str, batch: list[int]) -> tuple[float, int]:
    from mmengine.dataset import DefaultSampler

    idle = psutil.Process().memory_info().rss
    dataset = torch.utils.data.ConcatDataset([KnownSizes(size // 5), KnownSizes(size - size // 5)])
    with as_rank(5, 64):
        if base == 'DefaultSampler':
            sampler = DefaultSampler(dataset, seed=0)
        else:
            sampler = mmext.MultiDataSampler(dataset, [1, 1], seed=0)
        batches = mmext.MultiDataAspectRatioBatchSampler(sampler, batch)
    return timed(lambda: list(batches)), peak_rss() - idle


def scale() -> None:
    def rows() -> Iterator[list]:
        for base, batch in (
            ('MultiDataSampler', BATCH),
            ('MultiDataSampler', [2, 2]),
            ('DefaultSampler', BATCH),
        ):
            for size in (2_000_000, 20_000_000):
                seconds, memory = isolated(_plan, size, base, batch, method='spawn')
                yield [base, batch, f'{size:,}', f'{seconds:.2f} s', f'{memory / 2**20:.0f} MiB']

    header = ['base sampler', 'batch', 'images', 'time', 'peak memory']
    table("One rank's epoch, planned and listed, on 64 ranks", header, rows())


def _resume(loop: str, iteration: int) -> float:
    loader = dict(sampler=dict(type='InfiniteSampler'), batch_sampler=None, batch_size=2)
    config = detector_config((500, 500), loader=loader, train_cfg=dict(type=loop, max_iters=1))
    with tempfile.TemporaryDirectory() as folder:
        runner = build(folder, config)
        runner.train()
        runner.save_checkpoint(folder, 'at.pth', meta=dict(iter=iteration), by_epoch=False)
        config['train_cfg']['max_iters'] = iteration + 1
        times = []
        clock = On(before_train_iter=lambda *_, **__: times.append(time.perf_counter()))
        runner = build(folder, config | dict(resume=True, load_from=f'{folder}/at.pth'), [clock])
        start = time.perf_counter()
        runner.train()
    return times[0] - start


def resume() -> None:
    rows = (
        [loop, *(f'{isolated(_resume, loop, at):.2f} s' for at in (10, 10_000))]
        for loop in ('IterBasedTrainLoop', 'ResumableIterBasedTrainLoop')
    )
    title = 'From runner.train() to the first step, on 32 px images that need no decoding'
    table(title, ['loop', 'resumed at 10', 'at 10,000'], rows)


if __name__ == '__main__':
    main(lost, cost, scale, resume)
