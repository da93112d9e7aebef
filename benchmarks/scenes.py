"""Many labels, and large scenes. Usage: python -m benchmarks.scenes [PART...]"""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyogrio
import rasterio
import shapely
from rasterio.transform import from_origin
from torch.utils.data import DataLoader

import mmext
from mmext.core.sizes import MIB
from mmext.geo.stitching.merge import Detections, merge_tiles
from tests.support.scenes import CRS, write_scene

from .common import FOLDER, alternate, isolated, main, peak_rss, ratio, spread, table

SIDE, LABELS = 2048, 1000


def _write_labelled(folder: Path, count: int) -> None:
    """Empty scenes side by side, each with 1,000 octagons: in a GeoJSON each, and in one GeoPackage."""
    rng, everything = np.random.default_rng(0), []
    options = dict(geometry_type='Polygon', crs=CRS)
    for number in range(count):
        corner = np.array([400_000 + number % 32 * SIDE, 3_750_000 - number // 32 * SIDE])
        place = dict(crs=CRS, transform=from_origin(*corner, 1, 1), sparse_ok=True, tiled=True)
        rasterio.open(
            folder / f'{number}.tif', 'w', 'GTiff', SIDE, SIDE, 3, dtype='uint8', **place
        ).close()
        centres = shapely.points(corner + rng.uniform(20, SIDE - 20, (LABELS, 2)) * (1, -1))
        everything.append(shapely.to_wkb(shapely.buffer(centres, 12, quad_segs=2)))
        pyogrio.raw.write(str(folder / f'{number}.geojson'), everything[-1], [], [], **options)
    pyogrio.raw.write(str(folder / 'all.gpkg'), np.concatenate(everything), [], [], **options)


def _private_bytes(_: Any) -> int:
    # Not USS, which also counts pages of libraries that no other process happens to have mapped.
    return sum(m.private_dirty for m in psutil.Process().memory_maps())


def _index(folder: Path, ann_file: str) -> tuple:
    start = time.perf_counter()
    dataset = mmext.CachedRasterDataset(
        '*.tif', ann_file, folder, overlap=128, metainfo=dict(classes=('a',)), pipeline=[len]
    )
    seconds = time.perf_counter() - start
    size = sum(array.nbytes for array in vars(dataset._index).values())
    growth = []
    for method in ('fork', 'spawn'):
        options = dict(num_workers=1, collate_fn=_private_bytes, multiprocessing_context=method)
        growth += DataLoader(dataset, batch_size=len(dataset), **options)
    return seconds, size, *growth


def index() -> None:
    rows = []
    for count in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            isolated(_write_labelled, Path(folder), count)
            for ann_file in ('{stem}.geojson', 'all.gpkg'):
                seconds, *sizes = isolated(_index, Path(folder), ann_file)
                labels = f'{count * LABELS:,} in `{ann_file}`'
                rows.append(
                    [count, labels, f'{seconds:.1f} s', *(f'{s / MIB:.0f} MiB' for s in sizes)]
                )
    header = [
        'scenes',
        'polygons',
        'time',
        'index',
        "a forked worker's own memory",
        "a spawned one's",
    ]
    table('Indexing, and a worker that has gone through every tile', header, rows)


def _many_scenes(count: int) -> Path:
    folder = FOLDER / f'{count} scenes'
    if not folder.exists():
        part, pixels = FOLDER / 'scenes.part', np.ones((1024, 1024, 3), np.uint8)
        write_scene(part / '0.tif', pixels=pixels, tiled=True, compress='zstd')
        for number in range(1, count):
            shutil.copy(part / '0.tif', part / f'{number}.tif')
        part.rename(folder)
    return folder


def _start(folder: Path, index_dir: Path | None, fresh: bool = False) -> dict:
    config = dict(type=mmext.CachedRasterDataset, scenes=str(folder), cache=dict(size='1GiB'))
    if fresh and index_dir:
        shutil.rmtree(index_dir, ignore_errors=True)
    start = time.perf_counter()
    dataset = mmext.SharedDataset(config, index_dir) if index_dir else config.pop('type')(**config)
    return dict(seconds=time.perf_counter() - start, last=dataset.get_data_info(-1)['img_id'])


def start() -> None:
    folder, index_dir, _ = _many_scenes(10_000), FOLDER / 'scenes index', mmext.CachedRasterDataset
    ways = {'by itself': (None,), 'first start': (index_dir, True), 'second start': (index_dir,)}
    runs = alternate({name: partial(isolated, _start, folder, *way) for name, way in ways.items()})
    assert len({last for run in runs.values() for last in run['last']}) == 1
    plain = runs['by itself']['seconds']
    rows = [[n, spread(run['seconds'], 2), ratio(plain, run['seconds'])] for n, run in runs.items()]
    table('CachedRasterDataset on 10,000 scenes', ['', 'seconds', 'faster'], rows)


def _merge(across: int, down: int, per_tile: int) -> dict:
    """Tiles of 512 px with an overlap of 128. Each sees the objects of 8 to 60 px that reach into it."""
    rng, size, tiles = np.random.default_rng(0), np.array([across, down]) * 384 + 128, []
    centres = rng.uniform(0, size, (int(per_tile * size.prod() / 512**2), 2))
    halves = rng.uniform(4, 30, centres.shape)
    objects = np.hstack([centres - halves, centres + halves])
    for row in range(0, 384 * down, 384):
        band = objects[(objects[:, 3] > row + 4) & (objects[:, 1] < row + 508)]
        for col in range(0, 384 * across, 384):
            boxes = band[(band[:, 2] > col + 4) & (band[:, 0] < col + 508)] - [col, row] * 2
            boxes = np.clip(boxes + rng.normal(0, 1, boxes.shape), 0, 512)
            found = Detections(boxes, rng.random(len(boxes)), np.zeros(len(boxes), int))
            tiles.append(((col, row, 512, 512), found))
    before, start = peak_rss(), time.perf_counter()
    merge_tiles(tiles, tuple(size))
    seconds, count = time.perf_counter() - start, sum(len(found.scores) for _, found in tiles)
    return dict(seconds=seconds, memory=(peak_rss() - before) / MIB, count=count)


def merge() -> None:
    sizes = {
        '1,000 tiles': (40, 25, 100),
        'ten times the area': (100, 100, 100),
        'ten times the density': (40, 25, 1000),
    }
    runs = alternate({name: partial(isolated, _merge, *size) for name, size in sizes.items()})
    least = runs['1,000 tiles']['seconds']
    rows = [
        [
            name,
            f'{run["count"][0]:,}',
            spread(run['seconds'], 2),
            ratio(run['seconds'], least),
            spread(run['memory']),
        ]
        for name, run in runs.items()
    ]
    table("Merging one scene's tiles", ['', 'detections', 'seconds', 'as long', 'MiB'], rows)


if __name__ == '__main__':
    main(start, index, merge)
