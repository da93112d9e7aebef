"""`mmext predict` beside SAHI, and at scale. Usage: python -m benchmarks.predict [PART...]

MMEXT_TEST_DATA must name a folder with urban-trees/. All parts but `stages` first train a model.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from itertools import product
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely
from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.structures import InstanceData
from rasterio import Affine
from scipy.spatial import KDTree

import mmext
from benchmarks.common import FOLDER, alternate, isolated, main, peak_rss, ratio, spread, table
from mmext.core.sizes import MIB
from mmext.evaluation.average_precision import GroundTruth
from mmext.evaluation.scene_f1_metric import Counts, outcomes_of, pairs_by_distance
from mmext.geo.stitching.merge import Detections
from mmext.geo.tiling.windows import tile_starts
from tests.support.scenes import PIPELINE
from tests.support.spots import config_for, no_weights

HERE = FOLDER / 'predict'
CONFIG, CHECKPOINT = HERE / 'trees.py', HERE / 'trees.pth'
CROP, OVERLAP, METRES, CROPS_A_SIDE = 256, 32, 0.6, 28
TRANSFORM = Affine(METRES, 0, 400_000, 0, -METRES, 3_750_000)
MMEXT = sys.executable, '-m', 'mmext'


def _trees() -> Path:
    return Path(os.environ['MMEXT_TEST_DATA'], 'urban-trees').absolute()


def _train() -> None:
    HERE.mkdir(parents=True, exist_ok=True)
    if not CHECKPOINT.exists():
        flags = '--labels', '{dir}/{stem}.json', '--bands', '1,2,3', '--force'
        subprocess.run([*MMEXT, 'init', _trees() / 'train', *flags, '-o', CONFIG], check=True)
        subprocess.run([*MMEXT, 'train', CONFIG, '--work-dir', HERE / 'run'], check=True)
        shutil.copy((HERE / 'run/last_checkpoint').read_text().strip(), CHECKPOINT)


@cache
def _town() -> tuple[np.ndarray, np.ndarray]:
    """Crops that the model has not seen, laid side by side. The pixels, and the trees' places."""
    paths = sorted((_trees() / 'val').glob('*.tif'))
    pixels, points = np.empty((3, *[CROP * CROPS_A_SIDE] * 2), np.uint8), []
    choices = np.random.default_rng(0).integers(len(paths), size=(CROPS_A_SIDE, CROPS_A_SIDE))
    for (row, col), choice in np.ndenumerate(choices):
        with rasterio.open(paths[choice]) as crop:
            pixels[:, row * CROP :, col * CROP :][:, :CROP, :CROP] = crop.read((1, 2, 3))
        own = np.loadtxt(paths[choice].with_suffix('.csv'), delimiter=',', skiprows=1, ndmin=2)
        points.append(own + 0.5 + (col * CROP, row * CROP))
    return pixels, np.vstack(points)


def _scenes(name: str, side: int, corners: list[tuple[int, int]]) -> Path:
    """A folder with these squares of the town, which repeats beyond its edges."""
    (folder := HERE / name).mkdir(parents=True, exist_ok=True)
    for col, row in corners:
        if (path := folder / f'{row:05}_{col:05}.tif').exists():
            continue
        place = dict(crs='EPSG:32611', transform=TRANSFORM * Affine.translation(col, row))
        layout = dict(dtype='uint8', tiled=True, compress='deflate', photometric='RGB')
        rows, cols = np.arange(row, row + side), np.arange(col, col + side)
        part = HERE / 'part.tif'
        with rasterio.open(part, 'w', 'GTiff', side, side, 3, **place, **layout) as scene:
            scene.write(_town()[0].take(rows, 1, mode='wrap').take(cols, 2, mode='wrap'))
        part.rename(path)
    return folder


def _f1(centres: np.ndarray, scores: np.ndarray, side: int) -> float:
    """Within 6 m, in the town's top left square."""
    trees = _town()[1][(_town()[1] < side).all(axis=1)]
    truth = GroundTruth(np.tile(trees, 2), np.zeros(len(trees), int), np.zeros(len(trees), bool))
    found = Detections(np.tile(centres, 2), scores, np.zeros(len(scores), int))
    outcomes = outcomes_of(truth, found, pairs_by_distance(centres, trees, 6 / METRES))
    return Counts.of(outcomes, len(trees)).figures()['f1']


def _command(words: list, cores: int) -> dict:
    """The whole command, with its imports."""
    allowed = ','.join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    start, peak = time.perf_counter(), 0
    with (HERE / 'log').open('w') as log:
        process = subprocess.Popen(
            ['taskset', '-c', allowed, *map(str, words)], stdout=log, stderr=log
        )
    while process.poll() is None:
        with suppress(OSError, IndexError):  # It has just ended.
            peak = peak_rss(process.pid)
        time.sleep(0.05)
    assert not process.returncode, (HERE / 'log').read_text()
    return dict(seconds=time.perf_counter() - start, memory=peak / MIB)


def _mmext(scenes: Path, side: int, cores: int, *flags: object) -> dict:
    _train()
    output = HERE / 'map.gpkg'
    figures = _command([*MMEXT, 'predict', CONFIG, CHECKPOINT, scenes, '-o', output, *flags], cores)
    _, _, shapes, (_, scores, _) = pyogrio.raw.read(output)
    centres = shapely.get_coordinates(shapely.centroid(shapely.from_wkb(shapes)))
    in_pixels = np.column_stack(~TRANSFORM * tuple(centres.T))
    return dict(figures, count=len(scores), f1=_f1(in_pixels, scores, side))


def _sahi(scenes: Path, side: int, cores: int) -> dict:
    _train()
    output, (scene,) = HERE / 'sahi.npy', scenes.glob('*.tif')
    words = [
        sys.executable,
        '-m',
        'benchmarks.with_sahi',
        CONFIG,
        CHECKPOINT,
        scene,
        output,
    ]
    figures, found = _command(words, cores), np.load(output)
    centres = (found[:, :2] + found[:, 2:4]) / 2
    return dict(figures, count=len(found), f1=_f1(centres, found[:, 4], side))


def sahi() -> None:
    side = CROP * CROPS_A_SIDE
    scene = _scenes('whole', side, [(0, 0)]), side
    runs = alternate(
        {
            'SAHI, 1 core': partial(_sahi, *scene, 1),
            'mmext, 1 core': partial(_mmext, *scene, 1),
            'mmext, 2 cores, --nproc 2': partial(_mmext, *scene, 2, '--nproc', 2),
            'SAHI, 2 cores': partial(_sahi, *scene, 2),
            'mmext, 2 cores': partial(_mmext, *scene, 2),
        }
    )
    against = {
        'mmext, 1 core': 'SAHI, 1 core',
        'mmext, 2 cores': 'SAHI, 2 cores',
        'mmext, 2 cores, --nproc 2': 'mmext, 1 core',
    }
    rows = [
        [
            name,
            spread(own['seconds']),
            spread(runs[peer]['seconds'] / own['seconds'], 2, 'x') + f' {peer}' if peer else '',
            f'{own["f1"][0]:.4f}',
            f'{own["count"][0]:,}',
            f'{np.median(own["memory"]):,.0f}',
        ]
        for name, own in runs.items()
        for peer in [against.get(name, '')]
    ]
    header = ['', 'time, s', 'faster than', 'F1', 'detections', "a process's peak, MiB"]
    table(f'One scene of {side:,} px, with {len(_town()[1]):,} trees', header, rows)


def scale() -> None:
    side = 480
    corners = [(col * side, row * side) for row in range(13) for col in range(13)]
    folders = {count: _scenes(f'{count} scenes', side, corners[:count]) for count in (16, 160)}
    runs = alternate({n: partial(_mmext, folder, side, 2) for n, folder in folders.items()})
    rows = [
        [
            count,
            f'{own["count"][0]:,}',
            spread(own['seconds'], 1),
            ratio(own['seconds'], runs[16]['seconds']),
            spread(own['memory']),
            f'{np.median(own["memory"] / runs[16]["memory"]):.2f}x',
        ]
        for count, own in runs.items()
    ]
    table('Adjoining scenes', ['scenes', 'detections', 'time, s', '', 'peak, MiB', ''], rows)


@cache
def _seen_in(scenes: Path) -> dict[tuple[str, int, int], InstanceData]:
    """By scene and tile: the labelled trees, each a little off its place, and as many weak ones."""
    side, rng, seen = CROP * CROPS_A_SIDE, np.random.default_rng(0), {}
    trees = np.vstack([_town()[1] + shift for shift in product((0, side), repeat=2)])
    index = KDTree(trees)
    for path in sorted(scenes.glob('*.tif')):
        with rasterio.open(path) as scene:
            origin = ~TRANSFORM * (scene.transform * (0, 0))
            starts = tile_starts(scene.width, CROP, OVERLAP).tolist()
        for start in product(starts, repeat=2):
            corner = np.add(origin, start)
            own = trees[index.query_ball_point(corner + CROP / 2, CROP / 2 + 3, np.inf)] - corner
            centres = np.vstack([own, rng.uniform(0, CROP, own.shape)])
            boxes = np.hstack([centres - 7, centres + 7]) + rng.normal(0, 0.5, (len(centres), 4))
            scores = rng.uniform([[0.4], [0.05]], [[0.9], [0.25]], (2, len(own))).ravel()
            seen[(str(path), *start)] = InstanceData(
                bboxes=boxes.clip(0, CROP), scores=scores, labels=np.zeros(len(scores), int)
            )
    return seen


class _LookUp(BaseModel):
    """A model that costs nothing."""

    def __init__(self, scenes: str) -> None:
        super().__init__()
        self._scenes = Path(scenes)

    def test_step(self, data: dict) -> list:
        return self.forward(data['data_samples'])

    def forward(self, samples: list) -> list:
        for sample in samples:
            sample.pred_instances = _seen_in(self._scenes)[(sample.img_path, *sample.window[:2])]
        return samples


def _with_a_free_model(scenes: Path) -> dict:
    config = config_for(HERE, tile_size=CROP, overlap=OVERLAP, pipeline=PIPELINE[::2], mosaic=False)
    config, times = Config(config | dict(model=dict(type=_LookUp, scenes=str(scenes)))), []
    arguments = config, no_weights(HERE), scenes, HERE / 'map.gpkg'
    start = time.perf_counter()
    count = mmext.predict_scenes(*arguments, progress=lambda *_: times.append(time.perf_counter()))
    before, after = times[-1] - start, time.perf_counter() - times[-1]
    return dict(count=count, before=before, after=after, share=100 * after / (before + after))


def stages() -> None:
    """What more processes cannot share. The time is that of the call, without the imports.

    The scenes are tiled apart, since a surface is merged as one scene is.
    """
    side, ways = 2 * CROP * CROPS_A_SIDE, {}
    for size in (side, 1024):
        starts = range(0, side, size)
        name = f'{len(starts) ** 2} of {size:,} px'
        folder = _scenes(name, size, [(col, row) for row in starts for col in starts])
        _seen_in(folder)
        ways[name] = partial(isolated, _with_a_free_model, folder)
    import_module('mmext.inference.api')
    rows = [
        [
            name,
            f'{own["count"][0]:,}',
            *(spread(own[key], 2) for key in ('before', 'after')),
            spread(own['share'], 1, '%'),
        ]
        for name, own in alternate(ways).items()
    ]
    header = ['scenes', 'detections', 'until the last tile, s', 'after it, s', 'share']
    table('A GeoPackage, from a model that costs nothing', header, rows)


def seams() -> None:
    """The cuts do not follow those between the crops."""
    side, rows = 2400, []
    for name, size, step in (
        ('one', side, side),
        ('adjoining', 480, 480),
        ('overlapping', 480, 384),
    ):
        starts = range(0, side - size + 1, step)
        folder = _scenes(name, size, [(col, row) for row in starts for col in starts])
        apart = '--cfg-options', 'test_dataloader.dataset.mosaic=False'
        runs = [_mmext(folder, side, 2, *flags) for flags in ((), apart, ['--separate'])]
        figures = (text for one in runs for text in (f'{one["count"]:,}', f'{one["f1"]:.3f}'))
        rows.append([f'{len(starts) ** 2} of {size:,} px, {name}', *figures])
    header = ['scenes', 'detections', 'F1', 'with mosaic=False', 'F1', 'with --separate', 'F1']
    table('The same ground', header, rows)


if __name__ == '__main__':
    main(sahi, scale, stages, seams)
