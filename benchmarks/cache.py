"""The cache beside rasterio and torchgeo. Usage: python -m benchmarks.cache [PART...]

Needs torchgeo; see docs/benchmarks.md. Scenes are kept in work_dirs/benchmarks.
"""

import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np
import psutil
import rasterio
import torch
from mmcv.transforms import Compose
from mmdet.datasets.transforms import (
    LoadAnnotations,
    PackDetInputs,
    PhotoMetricDistortion,
    RandomFlip,
)
from mmengine.dataset import pseudo_collate
from rasterio.env import set_gdal_config
from rasterio.transform import from_origin
from rasterio.windows import Window
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchgeo.datasets import RasterDataset

import mmext
from mmext.core.sizes import MIB
from mmext.geo.tiling.windows import tile_starts
from tests.support.scenes import write_scene

from .common import FOLDER, alternate, isolated, main, ratio, spread, table

SIDE, TILE, OVERLAP, SCENES = 4096, 512, 128, 16
SCENE_BYTES = SIDE * SIDE * 4
LAYOUTS = {
    '512 px blocks': dict(tiled=True, blockxsize=512, blockysize=512),
    '256 px blocks': dict(tiled=True, blockxsize=256, blockysize=256),
    'one-row strips': dict(tiled=False, blockysize=1),
}


def scenes(count: int = SCENES, layout: str = '512 px blocks') -> list[str]:
    """Smooth ground with sensor noise, side by side. DEFLATE saves about a third."""
    paths = [FOLDER / layout / f'{number:03}.tif' for number in range(count)]
    for number, path in enumerate(paths):
        if not path.exists():
            part = path.with_suffix('.part')
            place = from_origin(400_000 + number * SIDE, 3_750_000, 1, 1)
            if number < 2:
                rng = np.random.default_rng(number)
                ground = rng.integers(60, 180, (SIDE // 64, SIDE // 64, 4), np.uint8)
                noise = rng.integers(0, 8, (SIDE, SIDE, 4), np.uint8)
                pixels = ground.repeat(64, 0).repeat(64, 1) + noise
                options = dict(compress='deflate', photometric='minisblack', **LAYOUTS[layout])
                write_scene(part, pixels=pixels, transform=place, **options)
            else:  # A copy costs a reader as much as a new scene.
                shutil.copy(paths[number % 2], part)
                with rasterio.open(part, 'r+') as raster:
                    raster.transform = place
            part.rename(path)
    return list(map(str, paths))


class Peer(Dataset):
    """The same tiles as mmext's, with GDAL's block cache as the budget."""

    def __init__(self, paths: list[str], budget: int | None, pipeline: Callable | None) -> None:
        starts = tile_starts(SIDE, TILE, OVERLAP).tolist()
        self.tiles = [(n, col, row) for n in range(len(paths)) for row in starts for col in starts]
        self.paths, self.pipeline, self.open = paths, pipeline, {}
        if budget is not None:
            set_gdal_config('GDAL_CACHEMAX', budget)

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, index: int) -> Any:
        image = self.read(*self.tiles[index])
        if self.pipeline is None:
            return dict(img=image)
        image = np.ascontiguousarray(np.asarray(image)[:3].transpose(1, 2, 0), np.uint8)
        return self.pipeline(dict(img=image, img_shape=image.shape[:2], ori_shape=image.shape[:2]))


class Rasterio(Peer):
    def read(self, scene: int, col: int, row: int) -> np.ndarray:
        if scene not in self.open:
            self.open[scene] = rasterio.open(self.paths[scene])
        return self.open[scene].read(window=Window(col, row, TILE, TILE))


class RasterioChannelsLast(Rasterio):
    """What an mmdet pipeline needs, and what mmext returns."""

    def read(self, scene: int, col: int, row: int) -> np.ndarray:
        return np.ascontiguousarray(super().read(scene, col, row).transpose(1, 2, 0))


class Torchgeo(Peer):
    def __init__(self, paths: list[str], *args: Any) -> None:
        super().__init__(paths, *args)
        self.dataset = RasterDataset(paths, cache=True)

    def read(self, scene: int, col: int, row: int) -> torch.Tensor:
        x, y = 400_000 + scene * SIDE + col, 3_750_000 - row
        return self.dataset[x : x + TILE, y - TILE : y]['image']


class InRam(Peer):
    def __init__(self, paths: list[str], *args: Any) -> None:
        super().__init__(paths, *args)
        self.arrays = [rasterio.open(path).read().transpose(1, 2, 0).copy() for path in paths]

    def read(self, scene: int, col: int, row: int) -> np.ndarray:
        return self.arrays[scene][row : row + TILE, col : col + TILE].copy()


RASTERIO, UNIFORM, ONE_CORE = (
    'rasterio, left C x H x W',
    'mmext, uniform shuffle',
    'mmext, on one core',
)
PEERS = {
    'torchgeo': Torchgeo,
    'rasterio, as H x W x C': RasterioChannelsLast,
    RASTERIO: Rasterio,
    'copy out of RAM': InRam,
}


def make(name: str, paths: list[str], budget: int | None, pipeline: str | None = None) -> tuple:
    """A dataset and its sampler. ``pipeline`` is 'stock', 'fast', or None for only the pixels."""
    steps = [LoadAnnotations(), PhotoMetricDistortion(), RandomFlip(prob=0.5), PackDetInputs()]
    if pipeline == 'fast':
        steps[1:3] = RandomFlip(prob=0.5), mmext.FastPhotoMetricDistortion()
    if name in PEERS:
        dataset = PEERS[name](paths, budget, Compose(steps) if pipeline else None)
    else:
        dataset = mmext.CachedRasterDataset(
            paths,
            tile_size=TILE,
            overlap=OVERLAP,
            bands=[1, 2, 3] if pipeline else None,
            cache=dict(size=budget),
            mosaic=False,  # The same tiles as the peers read.
            pipeline=[mmext.LoadRasterTile(), *(steps if pipeline else [])],
        )
    if name in PEERS or name == UNIFORM:
        return dataset, RandomSampler(dataset, generator=torch.Generator().manual_seed(0))
    return dataset, mmext.TileSampler(dataset, seed=0)


def _speed(name: str, paths: list[str], share: float, pipeline: str | None = None) -> dict:
    """The second epoch. A uniform shuffle is steady once its cache is full, so a part tells its rate."""
    torch.set_num_threads(1)
    cv2.setNumThreads(0)  # As MMEngine sets it.
    if name == ONE_CORE:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    dataset, sampler = make(name, paths, int(share * len(paths) * SCENE_BYTES), pipeline)
    sweeps, ours = isinstance(sampler, mmext.TileSampler), name not in PEERS
    order: list[int] = []
    collate = mmext.compact_collate if pipeline == 'fast' else pseudo_collate
    options = dict(num_workers=2, persistent_workers=True, collate_fn=collate)
    loader = pipeline and DataLoader(dataset, 8, sampler=order, **options)
    device = torch.empty(3, TILE, TILE)
    for epoch in range(2):
        if sweeps:
            sampler.set_epoch(epoch)
        order[:] = list(sampler)[: None if sweeps or (share > 1 and not epoch) else 640]
        misses = dataset.cache_counters()['misses'] if ours else 0
        start = time.perf_counter()
        for batch in loader or map(dataset.__getitem__, order):
            for image in batch['inputs'] if loader else ():
                device.copy_(image)  # A rank reads each image once, to send it to the GPU.
        result = dict(rate=len(order) / (time.perf_counter() - start))
    if ours:
        blocks = sum(
            -(-SIDE // r.scene.block[0]) * -(-SIDE // r.scene.block[1]) for r in dataset.readers
        )
        result['decodes'] = (
            (dataset.cache_counters()['misses'] - misses) / blocks * len(dataset) / len(order)
        )
    runs = np.lib.stride_tricks.sliding_window_view(
        np.array(order) * len(paths) // len(dataset), 16
    )
    return result | dict(scenes=np.mean([len(set(run)) for run in runs]))


def compare(title: str, contenders: dict[str, tuple]) -> None:
    """Each contender is the arguments of ``_speed``. The first is the one that ratios are for."""
    runs = alternate({name: partial(isolated, _speed, *args) for name, args in contenders.items()})
    first = next(iter(runs.values()))
    rows = [
        [
            name,
            spread(run['rate']),
            ratio(first['rate'], run['rate']),
            f'{np.median(run["decodes"]):.2f}' if 'decodes' in run else '',
            f'{np.median(run["scenes"]):.1f}',
        ]
        for name, run in runs.items()
    ]
    table(title, ['', 'tiles/s', 'the first is', 'decodes a block', 'scenes in 16 tiles'], rows)


def warm() -> None:
    compare('The data fits', {name: (name, scenes(), 1.25) for name in ('mmext', *PEERS)})


def tight() -> None:
    paths = scenes(SCENES, '256 px blocks')
    names = ('mmext', ONE_CORE, UNIFORM, *list(PEERS)[:3])
    compare('The budget is 10%, 256 px blocks', {name: (name, paths, 0.1) for name in names})


def layouts() -> None:
    for layout in ('512 px blocks', 'one-row strips'):
        paths = scenes(SCENES, layout)
        compare(f'The budget is 10%, {layout}', {n: (n, paths, 0.1) for n in ('mmext', RASTERIO)})


def _compare_loaders(title: str, share: float, pipelines: dict[str, tuple[str, ...]]) -> None:
    contenders = {
        f'{name.partition(",")[0]}, {pipeline} pipeline': (name, scenes(), share, pipeline)
        for pipeline, names in pipelines.items()
        for name in names
    }
    compare(f'DataLoader, 2 workers: {title}', contenders)


def loader() -> None:
    fast, stock = ('mmext', RASTERIO, 'torchgeo'), (RASTERIO, 'torchgeo', 'mmext')
    _compare_loaders('the data fits', 1.25, dict(fast=fast, stock=stock))


def tight_loader() -> None:
    pipelines = dict(fast=('mmext', RASTERIO), stock=(RASTERIO, 'torchgeo'))
    _compare_loaders('the budget is 10% (for peers, a worker)', 0.1, pipelines)


def many() -> None:
    paths = scenes(10 * SCENES)
    compare('160 scenes, the budget is 10%', {n: (n, paths, 0.1) for n in ('mmext', RASTERIO)})


def _drop(batch: list) -> int:
    return len(batch)


def _tree_pss(root: psutil.Process) -> int:
    return sum(p.memory_full_info().pss for p in [root, *root.children(recursive=True)])


def _memory(rank: int, name: str, workers: int, budget: int | None, epochs: int) -> list[int]:
    """This rank's PSS with its workers: idle, and then four times an epoch. No batch is kept."""
    import torch.distributed as dist

    dataset, sampler = make(name, scenes(), budget)
    batches: list[list[int]] = [[] for _ in range(workers)]
    options = dict(num_workers=workers, persistent_workers=True, collate_fn=_drop)
    loader = DataLoader(dataset, batch_sampler=batches, **options)
    readings = []

    def run_and_read() -> None:
        sum(loader)
        if dist.is_initialized():
            dist.barrier()
        readings.append(_tree_pss(psutil.Process()))
        if name == 'mmext' and rank == 0:
            # Pages of the cache that no process has mapped are in nobody's PSS.
            readings[-1] += _unmapped_cache(dataset)
        if dist.is_initialized():
            dist.barrier()

    run_and_read()
    for epoch in range(epochs):
        if name == 'mmext':
            sampler.set_epoch(epoch)
        for quarter in np.array_split(list(sampler), 4):
            batches[:] = quarter[:, None].tolist()
            run_and_read()
    return readings


def _unmapped_cache(dataset: Any) -> int:
    path = dataset.readers[0].cache.path
    job = psutil.Process().parent().children(recursive=True)
    mapped = sum(m.pss for p in job for m in p.memory_maps() if m.path == str(path))
    return os.stat(path).st_blocks * 512 - mapped


def memory() -> None:
    from matplotlib.figure import Figure

    from tests.support.ranks import run_ranks

    budget, rows = 256 * MIB, []
    figure = Figure((8, 4), layout='constrained')
    axes = figure.subplots()
    for name in ('mmext', 'torchgeo'):
        for colour, (ranks, workers) in enumerate([(1, 2), (1, 8), (1, 16), (2, 8)]):
            if name == 'torchgeo' and ranks > 1:  # It has no notion of ranks: see 16 workers.
                continue
            size = budget if name == 'mmext' else None  # torchgeo as it comes, with GDAL's default.
            by_rank = run_ranks(_memory, ranks, name, workers, size, 5, timeout=900)
            readings = np.sum(by_rank, axis=0)
            growth = (readings - readings[0]) / MIB
            label = f'{name}, {ranks} x {workers} workers'
            style = '-' if name == 'mmext' else '--'
            axes.plot(np.arange(len(growth)) / 4, growth, style, color=f'C{colour}', label=label)
            bound = budget // MIB + 32 * ranks * workers
            rows.append(
                [label, *(f'{g:,.0f}' for g in (growth[4], growth[-1], growth.max())), bound]
            )
    axes.set(xlabel='epoch', ylabel='growth over idle, MiB')
    figure.legend(loc='outside right upper')
    figure.savefig(FOLDER / 'cache-memory.png', dpi=90)
    header = ['', 'after epoch 1', 'after epoch 5', 'most', 'budget + 32 a worker']
    table('Growth of the process tree over its idle level, MiB', header, rows)


if __name__ == '__main__':
    main(warm, tight, layouts, loader, tight_loader, many, memory)
