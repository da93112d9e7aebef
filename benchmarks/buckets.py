"""What SizeBucketBatchSampler gains and costs. Usage: python -m benchmarks.buckets [PART...]

`buildings` and `trees` train on the sets under MMEXT_TEST_DATA, with a seed for each of RUNS.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import rasterio
import shapely
import torch
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.runner import Runner

import mmext  # noqa: F401
from tests.support.mask_rcnn import STOCK_CONFIGS
from tests.support.ranks import ROOT, as_rank, run_ranks
from tests.support.runs import On, build
from tests.support.shapes import (
    DINO,
    FASTER_RCNN,
    MASK_RCNN,
    THE_LINE,
    sizes_like_coco,
    stock_loader,
    useful_share,
    write_labels,
    write_photos,
)

from .common import FOLDER, RUNS, main, spread, table

SAMPLERS = {"the config's": {}, 'SizeBucketBatchSampler': THE_LINE}
PHOTOS, SHARE_STEPS = 20_000, 150
TIMED_STEPS, WARM_UP = 100, 2
TREE_SIZE = 16
Labelled = tuple[np.ndarray, np.ndarray]  # An image, and its objects' outlines in pixels.


def _photos() -> Path:
    if not (FOLDER / 'buckets/labels.json').exists():
        write_photos(FOLDER / 'buckets', PHOTOS)
    return FOLDER / 'buckets'


def _shapes(batch: dict) -> list[tuple]:
    return [tuple(image.shape[-2:]) for image in batch['inputs']]


def _share(name: str, line: dict, ranks: int = 8) -> float:
    np.random.seed(0)
    options, by_rank = stock_loader(name, _photos()) | line, []
    for rank in range(ranks):
        with as_rank(rank, ranks):
            loader = Runner.build_dataloader(options, seed=0)
        options['dataset'] = loader.dataset
        by_rank.append(list(map(_shapes, islice(loader, SHARE_STEPS))))
    divisor = Config.fromfile(STOCK_CONFIGS / name).model.data_preprocessor.pad_size_divisor
    return useful_share(zip(*by_rank, strict=True), divisor)


def share() -> None:
    init_default_scope('mmdet')
    rows = []
    for name in (FASTER_RCNN, MASK_RCNN, DINO):
        stock, ours = (_share(name, line) for line in SAMPLERS.values())
        rows.append([Path(name).stem, f'{stock:.3f}', f'{ours:.3f}', f'{ours / stock:.2f}x'])
    title = f'Computed pixels that are useful, in {SHARE_STEPS} steps on 8 ranks of 2'
    table(title, ['config', *SAMPLERS, 'ratio'], rows)


def _small_detector(loader: dict, seed: int) -> Config:
    config = Config.fromfile(ROOT / 'configs/_base_/tiny_atss.py')
    config.model.data_preprocessor.pad_size_divisor = 1  # As DINO's.
    config.update(train_dataloader=loader, randomness=dict(seed=seed), log_level='ERROR')
    config.update(val_cfg=None, test_cfg=None, default_hooks=dict(checkpoint=None))
    return config


def _timed_rank(rank: int, folder: str, loader: dict, seed: int) -> tuple[np.ndarray, list]:
    """Each step's seconds, on the clock and of CPU time, and its images' shapes."""
    torch.set_num_threads(1)
    config = _small_detector(loader, seed)
    # At half the width, a core takes less than a second for a step at DINO's sizes.
    config.model.backbone.update(stem_channels=16, base_channels=16)
    config.model.neck.update(in_channels=[16, 32], start_level=1, num_outs=2)
    config.model.bbox_head.anchor_generator.strides = [8, 16]
    config.train_cfg = dict(by_epoch=False, max_iters=WARM_UP + TIMED_STEPS)
    config.update(param_scheduler=None, log_processor=dict(by_epoch=False))
    times, shapes = [], []

    def note(runner: Runner, data_batch: dict, **_: object) -> None:
        times.append((time.perf_counter(), time.thread_time()))
        shapes.append(_shapes(data_batch))

    build(folder, config.to_dict(), [On(after_train_iter=note)]).train()
    return np.diff(times[WARM_UP - 1 :], axis=0), shapes[WARM_UP:]


def speed() -> None:
    """Both sides have the stock Runner. Each run has its own seed, and so its own random sizes."""
    seconds, busy, steps = ({name: [] for name in SAMPLERS} for _ in range(3))
    for seed in range(RUNS):
        for name, line in SAMPLERS.items():
            with tempfile.TemporaryDirectory() as folder:
                loader = stock_loader(DINO, _photos()) | line
                ranks = run_ranks(_timed_rank, 2, folder, loader, seed, timeout=900)
            clock, cpu = np.moveaxis([times for times, _ in ranks], -1, 0)
            seconds[name].append(clock[0].sum())
            busy[name].append(cpu.max(axis=0).sum())
            steps[name] += zip(*(shapes for _, shapes in ranks), strict=True)
    rows, stock = [], next(iter(SAMPLERS))
    pixels = {name: np.prod(steps[name], axis=-1) for name in SAMPLERS}
    for name in SAMPLERS:
        ratio = sum(seconds[stock]) / sum(seconds[name])
        rows.append(
            [
                name,
                f'{useful_share(steps[name]):.3f}',
                f'{pixels[name].size / sum(seconds[name]):.2f}',
                f'{ratio:.2f}x',
                spread(np.divide(seconds[stock], seconds[name]), 2, 'x'),
                # One side may have drawn smaller sizes by chance. This figure is free of that.
                f'{ratio * pixels[name].sum() / pixels[stock].sum():.2f}x',
                # Of the slower rank in each step. Other work on the machine hardly changes it.
                f'{sum(busy[stock]) / sum(busy[name]):.2f}x',
            ]
        )
    header = [
        'batch sampler',
        'useful share',
        'images/s',
        'ratio',
        'by run',
        'in pixels/s',
        'in CPU time',
    ]
    table(f"DINO's pipeline on 2 CPU ranks of 2, {RUNS} runs of {TIMED_STEPS} steps", header, rows)


def _pixels(scene: rasterio.DatasetReader) -> np.ndarray:
    return scene.read((3, 2, 1)).transpose(1, 2, 0)


def _trees(data: Path, part: str) -> Iterator[Labelled]:
    """The labels are points. So a box's size follows from nothing but the image's random size."""
    for path in sorted((data / 'urban-trees' / part).glob('*.tif')):
        points = np.loadtxt(path.with_suffix('.csv'), delimiter=',', skiprows=1, ndmin=2)
        centres = shapely.points(points.reshape(-1, 2) + 0.5)
        with rasterio.open(path) as scene:
            yield _pixels(scene), shapely.buffer(centres, TREE_SIZE / 2, cap_style='square')


def _buildings(data: Path, part: str) -> Iterator[Labelled]:
    """Every fourth chip is for validation."""
    outlines = shapely.get_parts(
        shapely.from_geojson((data / 'banepa/buildings.geojson').read_text())
    )
    for number, path in enumerate(sorted((data / 'banepa/imagery').glob('*.tif'))):
        if (number % 4 == 0) == (part == 'val'):
            with rasterio.open(path) as scene:
                matrix = np.reshape(~scene.transform, (3, 3))[:2]
                yield (
                    _pixels(scene),
                    shapely.transform(outlines, lambda xy, m=matrix: xy @ m[:, :2].T + m[:, 2]),
                )


def _cut_photos(images: Iterator[Labelled], folder: Path, each: int) -> None:
    """The images are square, so ``each`` windows of COCO's aspect ratios are cut from every one."""
    rng, photos = np.random.default_rng(0), []
    folder.mkdir()
    for pixels, outlines in images:
        for sides in sizes_like_coco(each, rng):
            width, height = sides = sides * len(pixels) // sides.max()
            left, top = corner = rng.integers(0, len(pixels) - sides + 1)
            name = f'{len(photos)}.png'
            cv2.imwrite(str(folder / name), pixels[top : top + height, left : left + width])
            parts = shapely.clip_by_rect(outlines, *corner, *(corner + sides))
            low, high = np.hsplit(shapely.bounds(parts[~shapely.is_empty(parts)]), 2)
            boxes = np.hstack([low - corner, high - low])[(high - low > TREE_SIZE / 2).all(axis=1)]
            photos.append((name, int(width), int(height), boxes.tolist()))
    write_labels(folder / 'labels.json', photos)


def _scores(rank: int, folder: Path, line: dict, seed: int, epochs: int) -> list[float]:
    """One rank takes the whole step, so that BatchNorm too sees nothing but one shape."""
    torch.set_num_threads(1)
    loader = stock_loader(DINO, folder / 'train', shrink=4) | dict(batch_size=8) | line
    config = _small_detector(loader, seed)
    config.train_cfg.update(max_epochs=epochs, val_interval=epochs)
    config.param_scheduler[0].T_max = epochs
    resize = dict(type='Resize', scale=(1333 // 4, 800 // 4), keep_ratio=True)
    pipeline = [dict(type='LoadImageFromFile'), resize, dict(type='PackDetInputs')]
    dataset = dict(loader['dataset'], data_root=str(folder / 'val'), pipeline=pipeline)
    config.val_dataloader = dict(
        batch_size=1,
        sampler=dict(type='DefaultSampler', shuffle=False),
        dataset=dict(dataset, test_mode=True),
    )
    config.val_evaluator = dict(type='CocoMetric', ann_file=str(folder / 'val/labels.json'))
    config.val_cfg = {}
    runner = build(folder / 'work', config.to_dict())
    runner.train()
    names = 'val/coco/bbox_mAP_50', 'val/coco/bbox_mAP'
    return [runner.message_hub.get_scalar(name).current() for name in names]


def _accuracy(read: Callable[[Path, str], Iterator[Labelled]], windows: int, epochs: int) -> None:
    data = Path(os.environ['MMEXT_TEST_DATA']).absolute()
    scores: dict[str, list] = {name: [] for name in SAMPLERS}
    with tempfile.TemporaryDirectory() as folder:
        for part in ('train', 'val'):
            _cut_photos(read(data, part), Path(folder, part), windows)
        for seed in range(RUNS):
            for name, line in SAMPLERS.items():
                scores[name] += run_ranks(
                    _scores, 1, Path(folder), line, seed, epochs, timeout=1800
                )
                print(name, f'seed {seed}', scores[name][-1], flush=True)
    for metric, rows in zip(('AP50', 'mAP'), np.moveaxis([*scores.values()], -1, 0), strict=True):
        table(
            f"{metric} after {epochs} epochs of DINO's pipeline, at a quarter of its sizes",
            ['batch sampler', *(f'seed {seed}' for seed in range(RUNS)), 'mean', 'ratio'],
            [
                [name, *(f'{x:.3f}' for x in (*row, row.mean(), row.mean() / rows[0].mean()))]
                for name, row in zip(SAMPLERS, rows, strict=True)
            ],
        )


def buildings() -> None:
    _accuracy(_buildings, windows=7, epochs=14)


def trees() -> None:
    _accuracy(_trees, windows=4, epochs=20)


if __name__ == '__main__':
    main(share, speed, buildings, trees)
