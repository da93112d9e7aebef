"""What TileSampler's sweeps cost in accuracy. Usage: python -m benchmarks.order

It trains on the urban trees set under MMEXT_TEST_DATA, with a cache for a tenth of it.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import rasterio
import shapely
from mmengine.config import Config

from tests.support.ranks import ROOT, run_ranks
from tests.support.runs import build
from tests.support.scenes import write_labels, write_scene

from .common import main, table

EPOCHS = 10


def _scenes(crops: Path, folder: Path) -> int:
    """Stack the crops eight to a scene, by place, so that a region differs from the next.

    A crop that is a scene of its own would make the sweep a plain shuffle.
    """
    paths, size = sorted(crops.glob('*.tif')), 0
    for number, group in enumerate(np.array_split(np.array(paths), len(paths) // 8)):
        pixels = np.concatenate([rasterio.open(path).read().transpose(1, 2, 0) for path in group])
        write_scene(folder / f'{number}.tif', pixels=pixels, photometric='minisblack', tiled=True)
        trees = [
            shapely.Point(x + 0.5, y + 0.5 + 256 * row)
            for row, path in enumerate(group)
            for x, y in np.loadtxt(path.with_suffix('.csv'), delimiter=',', skiprows=1, ndmin=2)
        ]
        write_labels(folder / f'{number}.json', trees)
        size += pixels[..., :3].nbytes
    return size


def _train(rank: int, folder: Path, data: Path, size: int, sampler: str, seed: int) -> tuple:
    config = Config.fromfile(ROOT / 'configs/urban_trees.py')
    config.train_dataloader.update(
        num_workers=0, persistent_workers=False, sampler=dict(type=sampler)
    )
    where = dict(data_root=str(folder), scenes='*.tif', ann_file='{stem}.json')
    config.train_dataloader.dataset.update(where, cache=dict(size=size // 10))
    config.val_dataloader.dataset.update(data_root=str(data), cache=dict(size=0))
    config.train_cfg.update(max_epochs=EPOCHS, val_interval=EPOCHS)
    config.param_scheduler[0].T_max = EPOCHS
    config.update(randomness=dict(seed=seed), custom_hooks=[], log_level='ERROR')
    runner = build(folder / f'{sampler}{seed}', config.to_dict())
    runner.train()
    lanes = getattr(getattr(runner.train_dataloader.sampler, '_sweep', None), 'lanes', 'all')
    return runner.message_hub.get_scalar('val/coco/bbox_mAP_50').current(), lanes


def accuracy() -> None:
    data, rows = Path(os.environ['MMEXT_TEST_DATA']).absolute() / 'urban-trees', []
    with tempfile.TemporaryDirectory() as name:
        size = _scenes(data / 'train', Path(name))
        for sampler in ('DefaultSampler', 'TileSampler'):
            arguments = (Path(name), data, size, sampler)
            runs = [run_ranks(_train, 2, *arguments, seed, timeout=900)[0] for seed in range(3)]
            scores = [score for score, _ in runs]
            rows.append([sampler, runs[0][1], *(f'{s:.3f}' for s in (*scores, np.mean(scores)))])
    header = ['sampler', 'regions at a time', 'seed 0', 'seed 1', 'seed 2', 'mean']
    table(f'AP50 on urban trees after {EPOCHS} epochs, cache at 10%', header, rows)


if __name__ == '__main__':
    main(accuracy)
