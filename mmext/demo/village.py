"""A synthetic village, with slanted houses for outlines and a raster of classes for land cover."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import rasterio
import shapely
from rasterio.features import rasterize
from rasterio.transform import from_origin
from shapely import affinity

_SIDE, _PLOT = 576, 48
_CRS, _PLACE = 'EPSG:32611', from_origin(500_000, 3_750_000, 0.5, 0.5)
_FIELD, _WOOD, _HOUSE = 1, 2, 3


def write_village(folder: Path) -> None:
    rng = np.random.default_rng(2)
    rows, cols = np.mgrid[:_SIDE, :_SIDE]
    cover = np.where(np.sin(cols / 41) * np.cos(rows / 53) > 0.55, _WOOD, _FIELD).astype(np.uint8)
    plots = product(range(_PLOT // 2, _SIDE, _PLOT), repeat=2)
    houses = [_house(x, y, rng) for x, y in plots if cover[y, x] == _FIELD and rng.random() < 0.85]
    numbers = rasterize(zip(houses, range(1, len(houses) + 1), strict=True), cover.shape)
    ground = np.where(cover[..., None] == _WOOD, (55, 105, 50), (150, 145, 110))
    roofs = rng.normal((190, 110, 95), 18, (len(houses) + 1, 3))
    pixels = rng.normal(np.where(numbers[..., None] > 0, roofs[numbers], ground), 8)

    folder.mkdir(parents=True, exist_ok=True)
    profile = dict(width=_SIDE, height=_SIDE, dtype='uint8', crs=_CRS, transform=_PLACE)
    with rasterio.open(folder / 'village.tif', 'w', count=3, **profile) as raster:
        raster.write(pixels.clip(0, 255).astype(np.uint8).transpose(2, 0, 1))
    with rasterio.open(folder / 'cover.tif', 'w', count=1, **profile) as raster:
        raster.write(np.where(numbers > 0, _HOUSE, cover).astype(np.uint8), 1)
        raster.update_tags(1, CLASS_1='field', CLASS_2='wood', CLASS_3='house')
    placed = (affinity.affine_transform(house, _PLACE.to_shapely()) for house in houses)
    features = [
        dict(type='Feature', properties=dict(kind='house'), geometry=one.__geo_interface__)
        for one in placed
    ]
    crs = dict(type='name', properties=dict(name=_CRS))
    (folder / 'houses.geojson').write_text(
        json.dumps(dict(type='FeatureCollection', crs=crs, features=features))
    )


def _house(x: int, y: int, rng: np.random.Generator) -> shapely.Geometry:
    across, down = rng.uniform((13, 9), (18, 14))
    plan = shapely.box(x - across, y - down, x + across, y + down)
    if rng.random() < 0.3:
        plan -= shapely.box(x, y, x + _PLOT, y + _PLOT)
    return affinity.rotate(plan, rng.uniform(0, 180), (x, y))
