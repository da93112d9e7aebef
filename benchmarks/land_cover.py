"""The three commands on Banepa's buildings: the score, and whether the map has seams."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely
from mmengine.config import Config
from rasterio import features
from rasterio.windows import from_bounds

from mmext.geo.tiling.windows import tile_starts

from .common import FOLDER, main, table, timed

WORK = FOLDER / 'land_cover'
EDGE = 8  # Pixels on either side of a tile's edge.


def data(name: str) -> Path:
    if 'MMEXT_TEST_DATA' not in os.environ:
        sys.exit('set MMEXT_TEST_DATA to the folder that has banepa/: see the README')
    return Path(os.environ['MMEXT_TEST_DATA'], 'banepa', name).absolute()


def mmext(*words: object) -> str:
    command = [sys.executable, '-m', 'mmext', *map(str, words)]
    return subprocess.run(command, cwd=WORK, check=True, stdout=subprocess.PIPE, text=True).stdout


def checkpoint() -> str:
    return (WORK / 'work_dirs/banepa/last_checkpoint').read_text()


def read(path: Path) -> np.ndarray:
    with rasterio.open(path) as raster:
        return raster.read(1)


def mapped(scenes: Path, name: str, **tiling: int) -> np.ndarray:
    options = [f'test_dataloader.dataset.{key}={value}' for key, value in tiling.items()]
    flags = ['--cfg-options', *options] if options else ['--picture', f'{name}.jpg']
    mmext('predict', 'banepa.py', checkpoint(), scenes, '-o', f'{name}.tif', *flags)
    return read(WORK / f'{name}.tif')


def score() -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    labels = '--labels', data('buildings.geojson'), '--task', 'segment'
    seconds = timed(lambda: mmext('init', data('imagery'), *labels, '-o', 'banepa.py', '--force'))
    seconds += timed(lambda: mmext('train', 'banepa.py'))
    log = mmext('test', 'banepa.py', checkpoint(), '--picture', 'worst.png')
    rows = [line.split() for line in log.partition('By class:')[2].splitlines()[1:4]]
    table(f'Held-out ground, after {seconds / 60:.1f} minutes', rows[0], rows[1:])


def seams() -> None:
    """Needs the model of ``score``."""
    pieces = mapped(data('imagery'), 'pieces')
    with rasterio.open(WORK / 'pieces.tif') as raster:
        place = dict(crs=raster.crs, transform=raster.transform)
    (height, width), path = pieces.shape, WORK / 'one_scene.tif'
    with rasterio.open(path, 'w', 'GTiff', width, height, 3, dtype='uint8', **place) as scene:
        for chip in map(rasterio.open, data('imagery').glob('*.tif')):
            window = from_bounds(*chip.bounds, place['transform'])
            col, row = round(window.col_off), round(window.row_off)
            scene.write(chip.read(), window=((row, row + chip.height), (col, col + chip.width)))
    agreeing = (mapped(path, 'whole') == pieces).mean()
    print(f'\nThe maps of one scene and of its 48 pieces agree in {agreeing:.4%} of the pixels')

    outlines = shapely.from_wkb(pyogrio.raw.read(data('buildings.geojson'))[2])
    truth = features.rasterize(outlines, pieces.shape, transform=place['transform'])
    untiled = mapped(path, 'untiled', tile_size=max(width, height)) != truth
    dataset, rows = Config.fromfile(WORK / 'banepa.py').test_dataloader.dataset, []
    for overlap in (dataset.overlap, 0):
        is_wrong = mapped(path, f'overlap_{overlap}', overlap=overlap) != truth
        down, across = (_near_edges(side, dataset.tile_size, overlap) for side in pieces.shape)
        at_edge = down[:, None] | across
        errors = is_wrong[at_edge], is_wrong[~at_edge], untiled[at_edge], untiled[~at_edge]
        rows.append([overlap, *(f'{pixels.mean():.2%}' for pixels in errors)])
    header = ['overlap', 'at edges', 'within', 'untiled, at edges', 'untiled, within']
    table('Wrong pixels, over the whole town', header, rows)


def _near_edges(length: int, size: int, overlap: int) -> np.ndarray:
    starts = tile_starts(length, size, overlap)
    edges = np.r_[starts[1:], starts[:-1] + size]
    return (abs(np.arange(length)[:, None] + 0.5 - edges) < EDGE).any(axis=1)


if __name__ == '__main__':
    main(score, seams)
