"""`mmext predict` beside mmseg's sliding window, and its memory at 10 times the area.

Usage: python -m benchmarks.segment [PART...]
MMEXT_TEST_DATA must name a folder with banepa/. The first run trains a model for some seconds.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import psutil
import rasterio
from mmengine.config import Config
from rasterio.merge import merge
from rasterio.windows import Window

from benchmarks import common
from benchmarks.common import FOLDER, alternate, main, spread, table
from mmext.configs import base_config
from mmext.core.sizes import MIB
from tests.support.cover import SEG_PIPELINE

HERE = FOLDER / 'segment'
CONFIG, CHECKPOINT = HERE / 'buildings.py', HERE / 'run/iter_60.pth'
TILE, OVERLAP = 512, 64
MMEXT = sys.executable, '-m', 'mmext'


def _banepa() -> Path:
    return Path(os.environ['MMEXT_TEST_DATA'], 'banepa').absolute()


def _train() -> None:
    """Only for long enough that the map has the patches of a real one."""
    if CHECKPOINT.exists():
        return
    dataset = dict(
        type='CachedRasterSegDataset',
        data_root=str(_banepa()),
        scenes='imagery',
        ann_file='buildings.geojson',
        metainfo=dict(classes=('background', 'building')),
        pipeline=SEG_PIPELINE,
    )
    config = Config.fromfile(base_config('segment'))
    config.merge_from_dict(
        dict(
            custom_imports=dict(imports=['mmext']),
            train_dataloader=dict(
                batch_size=4,
                sampler=dict(type='InfiniteSampler'),
                dataset=dict(dataset, tile_size=128),
            ),
            train_cfg=dict(by_epoch=False, max_iters=60),
            default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=60)),
            randomness=dict(seed=0),
            val_cfg=None,
            test_dataloader=dict(
                sampler=dict(type='DefaultSampler', shuffle=False),
                dataset=dict(dataset, tile_size=TILE, overlap=OVERLAP, test_mode=True),
            ),
            test_evaluator=dict(type='SceneIoUMetric'),
        )
    )
    HERE.mkdir(parents=True, exist_ok=True)
    config.dump(CONFIG)
    _command(*MMEXT, 'train', CONFIG, '--work-dir', CHECKPOINT.parent)


@cache
def _town() -> tuple[np.ndarray, dict]:
    paths = sorted((_banepa() / 'imagery').glob('*.tif'))
    pixels, transform = merge(paths)
    return pixels, dict(crs='EPSG:4326', transform=transform)


def _scene(width: int, height: int) -> Path:
    """The town, which repeats beyond its edges."""
    if not (path := HERE / f'{width}x{height}.tif').exists():
        (pixels, place), part = _town(), HERE / 'part.tif'
        layout = dict(dtype='uint8', tiled=True, compress='deflate', zlevel=1, photometric='RGB')
        with rasterio.open(part, 'w', 'GTiff', width, height, 3, **place, **layout) as scene:
            for top in range(0, height, 1024):
                rows = pixels.take(np.arange(top, min(top + 1024, height)), 1, mode='wrap')
                band = rows.take(np.arange(width), 2, mode='wrap')
                scene.write(band, window=Window(0, top, width, band.shape[1]))
        part.rename(path)
    return path


def _command(*words: object, watch: float = 0) -> dict:
    """The whole command, with its imports, on 2 cores. Its memory is read every ``watch`` seconds."""
    cores = ','.join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    start, peak, env = time.perf_counter(), 0, os.environ | dict(OMP_NUM_THREADS='2')
    with (HERE / 'log').open('w') as log:
        words = 'taskset', '-c', cores, *map(str, words)
        process = psutil.Popen(words, stdout=log, stderr=subprocess.STDOUT, env=env)
    while watch and process.poll() is None:
        with suppress(psutil.Error):  # One has just ended.
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(one.memory_full_info().pss for one in family))
        time.sleep(watch)
    assert not process.wait(), (HERE / 'log').read_text()
    return dict(seconds=time.perf_counter() - start, memory=peak / MIB)


def _mmext(scene: Path, watch: float = 0) -> dict:
    words = 'predict', CONFIG, CHECKPOINT, scene, '-o', HERE / 'mmext.tif'
    return _command(*MMEXT, *words, watch=watch)


def _mmseg(scene: Path) -> dict:
    words = '-m', 'benchmarks.with_mmseg', CONFIG, CHECKPOINT, scene, HERE / 'mmseg.tif'
    return _command(sys.executable, *words)


def sliding() -> None:
    _train()
    scene = _scene(side := 4096, side)
    runs = alternate({'mmseg': partial(_mmseg, scene), 'mmext': partial(_mmext, scene)})
    with rasterio.open(HERE / 'mmext.tif') as ours, rasterio.open(HERE / 'mmseg.tif') as theirs:
        same = (ours.read() == theirs.read()).mean()
    ours, theirs = runs['mmext']['seconds'], runs['mmseg']['seconds']
    rows = [
        ["mmseg's sliding window", spread(theirs, 1), '', ''],
        ['mmext predict', spread(ours, 1), spread(theirs / ours, 2, 'x'), f'{same:.2%}'],
    ]
    header = ['', 'time, s', 'faster', 'pixels that agree']
    table(f'One scene of {side:,} px, in tiles of {TILE} that overlap by {OVERLAP}', header, rows)


def memory() -> None:
    """Of all processes, with each page that they share counted once."""
    _train()
    sizes = (2048, 2048), (6477, 6476), (20480, 2048)
    runs = [_mmext(_scene(*size), watch=0.1) for size in sizes]
    rows = [
        [
            f'{width:,} x {height:,}',
            f'{width * height / np.prod(sizes[0]):.0f}x',
            f'{run["memory"]:,.0f}',
            f'{run["memory"] / runs[0]["memory"]:.2f}x',
        ]
        for (width, height), run in zip(sizes, runs, strict=True)
    ]
    table('A GeoTIFF of one scene', ['pixels', 'area', 'peak, MiB', ''], rows)


if __name__ == '__main__':
    common.RUNS = min(common.RUNS, 3)  # Each takes over half a minute.
    main(sliding, memory)
