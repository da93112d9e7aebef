"""TileDataset beside torchgeo, through a DataLoader. Usage: python -m benchmarks.tile_dataset [PART...]

Needs torchgeo; see docs/benchmarks.md. Both give batches of float32 images and int64 masks from
random windows, and torchgeo keeps its files open with GDAL's default cache in each worker.
"""

import os
import time
from functools import partial
from typing import Any

import numpy as np
import psutil
import rasterio
import torch
from torch.utils.data import DataLoader
from torchgeo.datasets import RasterDataset, stack_samples
from torchgeo.samplers import RandomGeoSampler

import mmext
from mmext.core.sizes import MIB
from tests.support.scenes import write_scene

from .cache import SIDE, scenes
from .common import FOLDER, alternate, isolated, main, ratio, spread, table

TILE, BATCH, SCENES = 256, 16, 2
BUDGET = 256 * MIB  # It holds three scenes with their masks.
OURS, BYTES = 'mmext', 'mmext, dtype=torch.uint8'


class Cover(RasterDataset):
    is_image = False


def labels(count: int) -> list[str]:
    """Patches of six classes, on each scene's own grid, so that torchgeo need not warp them."""
    paths = []
    for number, scene in enumerate(scenes(count)):
        if not (path := FOLDER / f'cover/{number:03}.tif').exists():
            classes = np.random.default_rng(number).integers(6, size=(SIDE // 16,) * 2)
            pixels = classes.astype(np.uint8).repeat(16, 0).repeat(16, 1)[..., None]
            with rasterio.open(scene) as raster:
                layout = dict(transform=raster.transform, tiled=True, compress='deflate')
            part = path.with_suffix('.part')
            write_scene(part, pixels=pixels, blockxsize=512, blockysize=512, **layout)
            part.rename(path)
        paths.append(str(path))
    return paths


def loader(name: str, count: int, workers: int) -> DataLoader:
    if name == 'torchgeo':
        tiles = RasterDataset(scenes(count)) & Cover(labels(count))
        sampler = RandomGeoSampler(tiles, TILE, count * (SIDE // TILE) ** 2)
    else:
        tiles = mmext.TileDataset(
            scenes(count),
            FOLDER / 'cover/{stem}.tif',
            tile_size=TILE,
            random_windows=True,
            cache=dict(size=BUDGET),
            dtype=torch.uint8 if name == BYTES else torch.float32,
        )
        sampler = mmext.TileSampler(tiles, seed=0)
    collate = stack_samples if name == 'torchgeo' else None
    options = dict(num_workers=workers, persistent_workers=True, collate_fn=collate)
    return DataLoader(tiles, BATCH, sampler=sampler, **options)


def _speed(name: str) -> dict:
    torch.set_num_threads(1)
    batches = loader(name, SCENES, 2)
    rates = {}
    for epoch in ('first', 'second'):
        start, tiles = time.perf_counter(), 0
        for batch in batches:
            assert (
                batch['image'].shape[1:] == (4, TILE, TILE) and batch['mask'].dtype == torch.int64
            )
            tiles += len(batch['image'])
        rates[epoch] = tiles / (time.perf_counter() - start)
    return rates


def speed() -> None:
    labels(SCENES)
    runs = alternate({n: partial(isolated, _speed, n) for n in ('torchgeo', OURS, BYTES)})
    peer = runs['torchgeo']
    rows = [
        [name, *(cell for n in run for cell in (spread(run[n]), ratio(run[n], peer[n])))]
        for name, run in runs.items()
    ]
    header = ['', 'tiles/s in epoch 1', 'times torchgeo', 'in epoch 2', 'times torchgeo']
    table(f'{SCENES} scenes with their labels, {TILE} px tiles, 2 workers', header, rows)


def _tree_pss(tiles: Any) -> int:
    """Pages of mmext's cache that no process has mapped are in nobody's PSS, and are added."""
    tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
    total = sum(process.memory_full_info().pss for process in tree)
    if isinstance(tiles, mmext.TileDataset):
        path = tiles.readers.cache.path
        mapped = sum(
            m.pss for process in tree for m in process.memory_maps() if m.path == str(path)
        )
        total += os.stat(path).st_blocks * 512 - mapped
    return total


def _memory(name: str, count: int, workers: int) -> list[int]:
    """With idle workers, and at most. Batches are dropped in the workers: they are alike for both."""
    torch.set_num_threads(1)
    made = loader(name, count, workers)
    order, tiles = list(made.batch_sampler), made.dataset
    batches: list[list] = [[] for _ in range(workers)]
    options = dict(num_workers=workers, persistent_workers=True, collate_fn=len)
    running, readings = DataLoader(tiles, batch_sampler=batches, **options), []
    for start in range(0, len(order) + 1, 16):
        sum(running)
        readings.append(_tree_pss(tiles))
        batches[:] = order[start : start + 16]
    return [readings[0], max(readings)]


def memory() -> None:
    count, rows = 2 * SCENES, []
    labels(count)
    for name, workers in ((OURS, 2), (OURS, 16), ('torchgeo', 16)):
        idle, most = np.divide(isolated(_memory, name, count, workers), MIB)
        rows.append([name, workers, f'{idle:,.0f}', f'{most:,.0f}', f'{most - idle:,.0f}'])
    title = f'PSS of the process tree over an epoch of {count} scenes, MiB. The budget is {BUDGET // MIB}'
    table(title, ['', 'workers', 'idle', 'most', 'growth'], rows)


if __name__ == '__main__':
    main(speed, memory)
