"""Synthetic scenes of trees and buildings, and a config to train on them."""

import json
from pathlib import Path

import numpy as np
import rasterio
from rasterio.transform import from_origin

_CRS, _METRES = 32611, 0.5
# Folder, scenes, side in pixels, objects in a scene, share of buildings.
_SETS = (('park', 3, 512, 110, 0.15), ('town', 2, 512, 90, 0.7), ('val', 2, 448, 70, 0.4))
_WITH_FAULTS = """_base_ = 'config.py'
custom_imports = dict(imports=['mmext', 'mmext.demo.faults'])
custom_hooks = [*_base_.custom_hooks, dict(type='DemoFaultsHook')]
val_evaluator = [dict(type='SceneF1Metric'), _base_.val_evaluator]

_town = _base_.train_dataloader.dataset.datasets[1]
_town.update(scenes=['town', 'broken'], ann_file='{dir}/{stem}.geojson')
"""


def write_demo(folder: Path, epochs: int | None = None) -> Path:
    """Write the data under ``folder``, and return a config that trains on it."""
    rng = np.random.default_rng(0)
    for name, scenes, side, objects, buildings in _SETS:
        (folder / 'data' / name).mkdir(parents=True, exist_ok=True)
        for number in range(scenes):
            path = folder / 'data' / name / f'{name}_{number}.tif'
            _write_scene(path, side, rng.random(objects) < buildings, rng)

    text = (Path(__file__).parent / 'config.py').read_text()
    text = text.replace("'work_dirs/demo/data'", repr(str(folder / 'data')))
    if epochs is not None:
        text = text.replace('max_epochs = 8', f'max_epochs = {epochs}')
    config = folder / 'config.py'
    config.write_text(text, encoding='utf-8')
    return config


def add_faults(config: Path) -> Path:
    """A config beside the demo's, which also has a broken tile and the faults of ``faults.py``."""
    broken = config.parent / 'data/broken/half_downloaded.tif'
    broken.parent.mkdir(exist_ok=True)
    _write_scene(broken, 128, np.ones(6, bool), np.random.default_rng(1))
    with broken.open('r+b') as file:
        file.seek(broken.stat().st_size // 2)
        file.write(bytes(broken.stat().st_size // 2))
    (path := config.with_name('with_faults.py')).write_text(_WITH_FAULTS)
    return path


def _write_scene(path: Path, side: int, is_building: np.ndarray, rng: np.random.Generator) -> None:
    transform = from_origin(
        *(rng.integers(-50, 50, 2) * 1000 + (400_000, 3_750_000)), _METRES, _METRES
    )
    rows, cols = np.mgrid[:side, :side]
    fields = np.sin(cols / 57 + rng.uniform(0, 6)) * np.cos(rows / 83 + rng.uniform(0, 6))
    pixels = (150, 145, 110) + 20 * fields[..., None]

    # At most one object in each 32 px cell, so that none hides another.
    cells = rng.choice((side // 32) ** 2, len(is_building), replace=False)
    features = []
    for cell, building in zip(cells, is_building, strict=True):
        x, y = np.array(divmod(cell, side // 32)) * 32 + 16 + rng.integers(-5, 6, 2)
        if building:
            dx, dy = rng.integers(6, 12, 2)
            pixels[y - dy : y + dy, x - dx : x + dx] = rng.normal((190, 110, 95), 18)
            ring = [(x - dx, y - dy), (x + dx, y - dy), (x + dx, y + dy), (x - dx, y + dy)]
            geometry = dict(type='Polygon', coordinates=[[transform * p for p in ring + ring[:1]]])
        else:
            near = np.s_[y - 10 : y + 10, x - 10 : x + 10]
            crown = np.hypot(cols[near] + 0.5 - x, rows[near] + 0.5 - y) < rng.uniform(6, 9)
            pixels[near][crown] = rng.normal((55, 105, 50), 10)
            geometry = dict(type='Point', coordinates=transform * (x, y))
        kind = 'building' if building else 'tree'
        features.append(dict(type='Feature', properties=dict(kind=kind), geometry=geometry))

    pixels = rng.normal(pixels, 8).clip(0, 255).astype(np.uint8)
    profile = dict(width=side, height=side, count=3, dtype='uint8', tiled=True, compress='deflate')
    with rasterio.open(path, 'w', crs=f'EPSG:{_CRS}', transform=transform, **profile) as raster:
        raster.write(pixels.transpose(2, 0, 1))
    crs = dict(type='name', properties=dict(name=f'urn:ogc:def:crs:EPSG::{_CRS}'))
    collection = dict(type='FeatureCollection', crs=crs, features=features)
    path.with_suffix('.geojson').write_text(json.dumps(collection))
