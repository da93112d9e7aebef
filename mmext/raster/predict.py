"""Whole scenes in, georeferenced detections out."""

import copy
import os
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np
import shapely
import torch
from mmdet.registry import DATASETS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.logging import MMLogger
from mmengine.model import BaseModel
from mmengine.registry import init_default_scope
from torch.utils.data import DataLoader

from mmext.core.models import model_options
from mmext.core.options import share
from mmext.core.threshold import DEFAULT_SCORE_THR, Threshold
from mmext.upstream.datasets import leaf_configs
from mmext.upstream.runners import MODES

from .dataset import CachedRasterDataset
from .detections.boxes import centres
from .detections.crowding import Crowding
from .detections.detector import load_trained
from .detections.links import EDGE
from .detections.merge import Detections, merge_tiles
from .detections.output import Output
from .detections.samples import as_detections, on_ground, on_valid_pixels
from .labels.aoi import MissingAoi, OutsideAoi
from .scenes.geometry import apply_affine, mask_outline
from .scenes.paths import SceneSpec
from .scenes.patterns import FilePattern
from .scenes.scene import Scene


def predict_scenes(
    config: Config | str | os.PathLike,
    checkpoint: str | os.PathLike,
    scenes: SceneSpec,
    output: str | os.PathLike,
    score_thr: float = DEFAULT_SCORE_THR,
    boxes_only: bool = False,
    progress: Callable[[int, int], None] | None = None,
    aoi: str | os.PathLike | Literal[False] | None = None,
) -> int:
    """Detect objects in ``scenes``, write them to ``output``, and return how many there are.

    Tiles are cut and prepared as in the config's ``test_dataloader``. ``output`` is replaced only
    once it is complete. ``progress`` is called with the tiles done and the tiles in all.

    Args:
        score_thr: By default the one that validation has left in the checkpoint, or else 0.3.
        aoi: The area to map. By default the config's, and with False all of the scenes.
    """
    file = Output(Path(output))
    share(score_thr, 'score_thr')
    config = copy.deepcopy(config) if isinstance(config, Config) else Config.fromfile(config)
    init_default_scope(config.get('default_scope') or 'mmdet')
    loader = _tile_loader(config, scenes, aoi)
    by_id = {reader.scene.id: reader.scene for reader in loader.dataset.readers}
    file.spare(_inputs(config, list(by_id.values())))
    if loader.dataset.aoi:
        file.spare({loader.dataset.aoi.for_scene(scene.path) for scene in by_id.values()})
    file.expect(list(by_id.values()))
    classes = loader.dataset.metainfo.get('classes')
    model, classes, kept = load_trained(model_options(config), os.fspath(checkpoint), classes)
    score_thr = _threshold(score_thr, kept)

    crowding = Crowding(model)
    samples = _predictions(model, loader, crowding, progress)
    for scene_id, tiles in groupby(samples, lambda sample: sample.scene[0]):
        shapes, found = _detect(by_id[scene_id], tiles, score_thr, boxes_only)
        names = [str(classes[label]) for label in found.labels]
        file.add(by_id[scene_id], shapes, names, found.scores)
        crowding.check(score_thr)
    return file.write()


def _threshold(given: float, kept: Threshold | None) -> float:
    if given is not DEFAULT_SCORE_THR or kept is None:
        return given
    MMLogger.get_current_instance().info(
        f'Keeping scores of {kept.score_thr:g} or more, as in the validation at step {kept.step}'
    )
    return kept.score_thr


def _inputs(config: Config, scenes: list[Scene]) -> Iterator[str]:
    """The files of ``scenes``, and the labels that the config has for them."""
    yield from (path for scene in scenes if scene.parts for path in scene.parts.paths)
    for mode in MODES:
        for options in leaf_configs((config.get(f'{mode}_dataloader') or {}).get('dataset', {})):
            for file in filter(None, (options.get('ann_file'), options.get('aoi'))):
                pattern = FilePattern.under(options.get('data_root'), file)
                yield from {pattern.for_scene(scene.path) for scene in scenes}


def _tile_loader(
    config: Config, scenes: SceneSpec, aoi: str | os.PathLike | Literal[False] | None
) -> DataLoader:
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
    unused = dict.fromkeys(('data_prefix', 'ann_file', 'indices', 'filter_cfg', 'split'))
    own = dict(unused, data_root='', scenes=scenes, test_mode=True, cache=cache, aoi=aoi or None)
    remedy = 'to map all of the scenes, give --everywhere (aoi=False)'
    if is_configs_aoi := aoi is None and options.get('aoi'):
        own['aoi'] = FilePattern.under(options.get('data_root'), options['aoi'])
    try:
        dataset = DATASETS.build({**options, **own})
    except (OutsideAoi, MissingAoi) as error:
        if not is_configs_aoi:
            raise
        raise ValueError(f"{error}. That aoi is the config's: {remedy}.") from None
    if is_configs_aoi:
        MMLogger.get_current_instance().warning(f"Only the config's aoi is mapped: {remedy}")
    sizes = {key: loader[key] for key in ('batch_size', 'num_workers') if key in loader}
    return DataLoader(dataset, collate_fn=pseudo_collate, **sizes)


def _predictions(
    model: BaseModel, loader: DataLoader, crowding: Crowding, progress: Callable | None
) -> Iterator[DetDataSample]:
    done = 0
    for batch in loader:
        masks = [sample.get('valid_bits') for sample in batch['data_samples']]
        if any(bits is None or bits.any() for bits in masks):
            with torch.no_grad():
                samples = model.test_step(batch)
            crowding.see(batch, samples)
            yield from samples
        done += len(masks)
        if progress:
            progress(done, len(loader.dataset))


def _detect(
    scene: Scene, samples: Iterator[DetDataSample], score_thr: float, boxes_only: bool
) -> tuple[np.ndarray, Detections]:
    """One scene's detections, and their shapes in its CRS.

    The threshold applies after merging, as in the metric: a weak part still belongs to its object.
    """
    tiles, outlines, least = [], [], np.float32(score_thr)  # The type that scores were made in.
    grounds = []
    for sample in samples:
        grounds.append(sample.get('scored_ground'))
        seen = as_detections(sample.pred_instances)
        rows = np.flatnonzero(on_valid_pixels(seen, sample.get('valid_bits')))
        tiles.append((sample.window, seen := seen.take(rows)))
        if 'masks' in sample.pred_instances and not boxes_only:
            outlines += _traced(sample, rows, seen, least)  # At once: a mask is a tile's size.
    found, members = merge_tiles(tiles, (scene.grid.width, scene.grid.height))
    wanted = found.scores >= least
    if any(grounds):
        wanted &= on_ground(centres(found.boxes), shapely.union_all(shapely.from_wkb(grounds)))
    kept = np.flatnonzero(wanted)
    found = found.take(kept)
    shapes = shapely.box(*found.boxes.T)
    if outlines:
        joined = [shapely.union_all([outlines[part] for part in members[row]]) for row in kept]
        shapes = np.where(shapely.is_empty(np.array(joined, object)), shapes, joined)
    return apply_affine(shapes, scene.grid.transform), found


def _traced(sample: DetDataSample, rows: np.ndarray, seen: Detections, least: np.float32) -> list:
    """In the scene's pixels. A weak detection can be part of a kept object only if an edge cuts it."""
    col, row, width, height = sample.window
    at_edge = (((0, 0, width, height) - seen.boxes) * (-1, -1, 1, 1) <= EDGE + 1).any(axis=1)
    needed = at_edge | (seen.scores >= least)
    outlines = np.full(len(rows), None)
    masks = sample.pred_instances.masks[rows[needed].tolist()].cpu().numpy()
    outlines[needed] = np.array([mask_outline(mask) for mask in masks], object)
    return list(apply_affine(outlines, (1, 0, col, 0, 1, row)))
