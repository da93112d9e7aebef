"""Whole scenes in, georeferenced detections out."""

import copy
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
import pyogrio
import shapely
import torch
from mmdet.registry import DATASETS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.model import BaseModel
from mmengine.registry import init_default_scope
from torch.utils.data import DataLoader

from mmext.core.models import model_options
from mmext.upstream.datasets import leaf_configs

from .dataset import CachedRasterDataset
from .detections.detector import load_detector
from .detections.merge import Detections, merge_tiles
from .metric import as_detections
from .scenes.geometry import apply_affine, mask_outline, reproject
from .scenes.paths import SceneSpec
from .scenes.scene import Scene

_DRIVERS = {'.gpkg': 'GPKG', '.geojson': 'GeoJSON', '.json': 'GeoJSON'}
_LON_LAT = 'EPSG:4326'


def predict_scenes(
    config: Config | str | os.PathLike,
    checkpoint: str | os.PathLike,
    scenes: SceneSpec,
    output: str | os.PathLike,
    score_thr: float = 0.3,
    boxes_only: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> int:
    """Detect objects in ``scenes``, write them to ``output``, and return how many there are.

    Tiles are cut and prepared as in the config's ``test_dataloader``. ``output`` is replaced only
    once it is complete. ``progress`` is called with the tiles done and the tiles in all.
    """
    output = Path(output)
    driver = _DRIVERS.get(output.suffix.lower())
    if driver is None:
        raise ValueError(f'{output} must end in one of {list(_DRIVERS)}')
    if not 0 <= score_thr <= 1:
        raise ValueError(f'score_thr={score_thr} must be from 0 to 1')
    config = copy.deepcopy(config) if isinstance(config, Config) else Config.fromfile(config)
    init_default_scope(config.get('default_scope') or 'mmdet')
    loader = _tile_loader(config, scenes)
    by_id = {reader.scene.id: reader.scene for reader in loader.dataset.readers}
    crs = _output_crs(list(by_id.values()), driver)
    classes = loader.dataset.metainfo.get('classes')
    model, classes = load_detector(model_options(config), os.fspath(checkpoint), classes)

    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix='.mmext-', dir=output.parent) as scratch:
        geometries, names, scores, paths = [], [], [], []
        samples = _predictions(model, loader, progress)
        for scene_id, tiles in groupby(samples, lambda sample: sample.scene[0]):
            scene = by_id[scene_id]
            shapes, found = _detect(scene, tiles, score_thr, boxes_only)
            geometries += list(reproject(shapes, scene.grid.crs, crs))
            names += [str(classes[label]) for label in found.labels]
            scores += found.scores.round(4).tolist()
            paths += [scene.path.partition('?')[0]] * len(shapes)  # A URL's query may be a secret.

        partial = Path(scratch, output.name)
        multi = any(isinstance(geometry, shapely.MultiPolygon) for geometry in geometries)
        with warnings.catch_warnings():
            warnings.filterwarnings('ignore', "'crs' was not provided")
            pyogrio.raw.write(
                str(partial),
                shapely.to_wkb(np.array(geometries, object)),
                [np.array(names, object), np.array(scores, float), np.array(paths, object)],
                ['class', 'score', 'scene'],
                layer='detections',
                driver=driver,
                geometry_type='MultiPolygon' if multi else 'Polygon',
                promote_to_multi=multi,
                crs=crs,
                layer_options=dict(RFC7946='YES', COORDINATE_PRECISION=8)
                if driver == 'GeoJSON'
                else {},
            )
        partial.replace(output)
    return len(geometries)


def _tile_loader(config: Config, scenes: SceneSpec) -> DataLoader:
    loader = config.get('test_dataloader') or config.get('val_dataloader') or {}
    options = leaf_configs(loader.get('dataset', {}))[0]
    kind = options.get('type')
    kind = DATASETS.get(kind) if isinstance(kind, str) else kind
    if not (isinstance(kind, type) and issubclass(kind, CachedRasterDataset)):
        raise ValueError(
            f"the config's test_dataloader has the dataset {options.get('type')!r}: predicting "
            'needs a CachedRasterDataset there, to say how scenes are cut into tiles'
        )
    # Tiles come row by row, so the cache need only hold a band across one scene.
    cache = {'size': '256MiB', **(options.get('cache') or {})}
    unlabelled = dict(data_root='', data_prefix=None, ann_file=None, indices=None, filter_cfg=None)
    dataset = DATASETS.build(
        {**options, **unlabelled, 'scenes': scenes, 'test_mode': True, 'cache': cache}
    )
    sizes = {key: loader[key] for key in ('batch_size', 'num_workers') if key in loader}
    return DataLoader(dataset, collate_fn=pseudo_collate, **sizes)


def _output_crs(scenes: list[Scene], driver: str) -> str | None:
    systems = {scene.grid.crs for scene in scenes}
    if driver == 'GPKG' and len(systems) == 1:
        return systems.pop()
    for scene in scenes:
        if scene.grid.crs is None:
            raise ValueError(
                f'{scene.path} has no CRS, so its detections have no longitude and latitude: '
                'write such scenes to a .gpkg of their own'
            )
    return _LON_LAT


def _predictions(
    model: BaseModel, loader: DataLoader, progress: Callable | None
) -> Iterator[DetDataSample]:
    done = 0
    for batch in loader:
        with torch.no_grad():
            samples = model.test_step(batch)
        yield from samples
        done += len(samples)
        if progress:
            progress(done, len(loader.dataset))


def _detect(
    scene: Scene, samples: Iterator[DetDataSample], score_thr: float, boxes_only: bool
) -> tuple[np.ndarray, Detections]:
    """One scene's detections, and their shapes in its CRS."""
    tiles, outlines = [], []
    for sample in samples:
        instances = sample.pred_instances
        instances = instances[instances.scores >= score_thr]
        tiles.append((sample.window, as_detections(instances)))
        if 'masks' in instances and not boxes_only:  # Traced at once: a mask is a tile's size.
            traced = np.array(
                [mask_outline(mask) for mask in instances.masks.cpu().numpy()], object
            )
            outlines += list(apply_affine(traced, (1, 0, sample.window[0], 0, 1, sample.window[1])))
    found, members = merge_tiles(tiles, (scene.grid.width, scene.grid.height))
    shapes = shapely.box(*found.boxes.T)
    if outlines:
        joined = np.array([shapely.union_all([outlines[i] for i in group]) for group in members])
        shapes = np.where(shapely.is_empty(joined), shapes, joined)
    return apply_affine(shapes, scene.grid.transform), found
