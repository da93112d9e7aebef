"""Remote scenes beside rasterio and async-geotiff. Usage: python -m benchmarks.remote [PART...]"""

import asyncio
import os
import time
import zlib
from collections.abc import Callable
from functools import partial

import numpy as np
import rasterio
from async_geotiff import GeoTIFF
from async_geotiff import Window as AsyncWindow
from obstore.store import HTTPStore
from rasterio.windows import Window

import mmext
from mmext.geo.tiling.windows import tile_starts
from tests.support.scenes import write_scene
from tests.support.servers import Server

from .common import FOLDER, alternate, isolated, main, ratio, spread, table

ROOT = FOLDER / 'remote'
SIDE, TILE, OVERLAP, LATENCY = 2048, 512, 128, 0.04
STARTS = tile_starts(SIDE, TILE, OVERLAP).tolist()


def scenes(count: int) -> list[str]:
    """Smooth ground with sensor noise, as COGs with 512 px blocks."""
    for number in range(count):
        if not (path := ROOT / f'{number}.tif').exists():
            rng = np.random.default_rng(number)
            ground = rng.integers(60, 180, (SIDE // 64, SIDE // 64, 3), np.uint8)
            noise = rng.integers(0, 8, (SIDE, SIDE, 3), np.uint8)
            pixels = ground.repeat(64, 0).repeat(64, 1) + noise
            write_scene(path.with_suffix('.part'), pixels=pixels, driver='COG', compress='deflate')
            path.with_suffix('.part').rename(path)
    return [f'{number}.tif' for number in range(count)]


def _order(names: list[str]) -> list[tuple[str, int, int]]:
    """The order of a TileSampler with seed 0, where the data fits."""
    tiles = [(name, col, row) for name in names for row in STARTS for col in STARTS]
    return [tiles[index] for index in np.random.default_rng([0, 0]).permutation(len(tiles))]


def read_mmext(url: str, names: list[str]) -> list[np.ndarray]:
    dataset = mmext.CachedRasterDataset(
        [f'{url}/{name}' for name in names],
        tile_size=TILE,
        overlap=OVERLAP,
        bands=[1, 2, 3],
        pipeline=[mmext.LoadRasterTile()],
    )
    return [
        dataset[index]['img'].transpose(2, 0, 1) for index in mmext.TileSampler(dataset, seed=0)
    ]


def read_rasterio(url: str, names: list[str]) -> list[np.ndarray]:
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN='EMPTY_DIR'):
        rasters = {name: rasterio.open(f'{url}/{name}') for name in names}
        return [
            rasters[n].read(window=Window(col, row, TILE, TILE)) for n, col, row in _order(names)
        ]


def read_async(at_once: int, url: str, names: list[str]) -> list[np.ndarray]:
    async def read_all() -> list[np.ndarray]:
        store = HTTPStore.from_url(url, client_options=dict(allow_http=True))
        opened = await asyncio.gather(*(GeoTIFF.open(name, store=store) for name in names))
        rasters, turns = dict(zip(names, opened, strict=True)), asyncio.Semaphore(at_once)

        async def read(name: str, col: int, row: int) -> np.ndarray:
            async with turns:
                return (await rasters[name].read(window=AsyncWindow(col, row, TILE, TILE))).data

        return await asyncio.gather(*(read(*tile) for tile in _order(names)))

    return asyncio.run(read_all())


def _timed(read: Callable, url: str, names: list[str]) -> dict:
    start = time.perf_counter()
    tiles = read(url, names)
    rate = len(tiles) / (time.perf_counter() - start)
    return dict(rate=rate, pixels=[zlib.crc32(np.ascontiguousarray(tile)) for tile in tiles])


def cold() -> None:
    os.environ['NO_PROXY'] = '127.0.0.1'
    names, _ = scenes(12), mmext.CachedRasterDataset  # Importing it is not timed.
    readers = {
        'mmext': read_mmext,
        'rasterio': read_rasterio,
        'async-geotiff, 16 tiles at a time': partial(read_async, 16),
        'async-geotiff, 64 tiles at a time': partial(read_async, 64),
    }
    with Server(ROOT, LATENCY) as server:

        def run(read: Callable) -> dict:
            server.forget()
            result = isolated(_timed, read, f'http://127.0.0.1:{server.port}', names)
            lengths = [length for *_, length in server.requests()]
            return result | dict(requests=len(lengths), megabytes=sum(lengths) / 1e6)

        runs = alternate({name: partial(run, read) for name, read in readers.items()})
    ours = runs['mmext']
    assert all((run['pixels'] == ours['pixels'][0]).all() for run in runs.values())
    rows = [
        [name, spread(run['rate']), ratio(ours['rate'], run['rate'])]
        + [spread(run[key]) for key in ('requests', 'megabytes')]
        for name, run in runs.items()
    ]
    title = f'{len(_order(names))} cold tiles of {len(names)} COGs, {LATENCY * 1000:.0f} ms away'
    table(title, ['', 'tiles/s', 'mmext is', 'requests', 'MB'], rows)


if __name__ == '__main__':
    main(cold)
