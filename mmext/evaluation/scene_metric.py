"""What the metrics of whole scenes share: putting each scene together from its tiles."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely
from mmengine.evaluator import BaseMetric
from rasterio import Affine

from mmext.core.log import get_logger
from mmext.core.protocols import DataBatch
from mmext.geo.io.grid import Grid, Window
from mmext.geo.io.scene import fingerprint
from mmext.geo.io.scene_names import file_name
from mmext.geo.stitching.merge import (
    EDGE,
    Detections,
    as_detections,
    cut_by_scene,
    kind_of,
    merge_tiles,
    on_valid_pixels,
)
from mmext.geo.targets.boxes import centres
from mmext.geo.targets.shapes import ShapeKind, filled_as_coco, of_rings, union

from .average_precision import GroundTruth
from .threshold import LEAST_LEARNED
from .whole_scenes import WholeScene


@dataclass(frozen=True, order=True)
class _Scene:
    id: int
    size: tuple[int, int]
    tile_count: int
    path: str
    mosaic: int


@dataclass
class _ScoredTile:
    scene: _Scene
    window: Window
    objects: np.ndarray  # As ``TileIndex.whole_objects`` gives them.
    found: Detections
    georeference: tuple | None
    ground: bytes | None  # The scored part of the tile as WKB, under an aoi or a split.
    true_outlines: list[shapely.Geometry] | None
    extents: np.ndarray
    cut: np.ndarray  # Which detections another scene may show more of.
    files: np.ndarray
    kind: ShapeKind


def tell_if_nothing_learned(name: str, figure: float) -> None:
    if figure < LEAST_LEARNED:
        get_logger().warning(
            f'The model has learned next to nothing that holds on these scenes: {name} is '
            f'{figure:.3f}. If training is over, check with `mmext browse` that the labels lie on '
            f'their objects, and then add labels or epochs.'
        )


class SceneMetric(BaseMetric):
    compares_pixels = False  # Whether a mask is compared with its label's pixels, or its outline.
    kept_scenes: list[WholeScene] | None = None  # If set to a list, rank 0 puts the scenes in it.

    def process(self, data_batch: DataBatch, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            if 'scene_objects' not in sample:
                raise ValueError(
                    f'{type(self).__name__} got {sample.get("img_path")}, which is not a tile '
                    f"packed by a CachedRasterDataset's own pipeline: use CocoMetric for it"
                )
            predicted, window = sample['pred_instances'], sample['window']
            kind, outlines = kind_of(predicted), None
            if kind == 'outlines' and 'instances' not in sample:  # As in older --out files.
                kind = 'boxes'
            found = as_detections(predicted, window, kind == 'outlines')
            if kind != 'boxes':
                shape_of = (
                    filled_as_coco if self.compares_pixels and kind == 'outlines' else of_rings
                )
                outlines = [shape_of(one['mask'], *window[:2]) for one in sample['instances']]
            found = found.take(on_valid_pixels(found, sample.get('valid_bits')))
            scene_id, *size = sample['scene']
            facts = (
                sample.get('scene_tiles', 0),
                sample.get('scene_path') or sample.get('img_path', ''),
            )
            scene = _Scene(scene_id, tuple(size), *facts, sample.get('mosaic', scene_id))
            place = sample.get('georeference'), sample.get('scored_ground')
            objects = sample['scene_objects']
            extents = sample.get('object_extents', np.zeros((len(objects), 7)))
            cut = cut_by_scene(found.boxes, window, size, sample.get('valid_bits'))
            files = sample.get('file_frames', np.empty((0, 4), int))
            self.results.append(
                _ScoredTile(
                    scene, window, objects, found, *place, outlines, extents, cut, files, kind
                )
            )

    def kept(self, scenes: list[WholeScene]) -> list[WholeScene]:
        if self.kept_scenes is not None:
            self.kept_scenes[:] = scenes
        return scenes

    def scenes_of(self, results: list[_ScoredTile]) -> list[WholeScene]:
        """The separate scenes. An object that several show is in each, until ``joined`` runs."""
        if not results:
            raise ValueError(
                f"{type(self).__name__} has no sample to score: check the dataset's files"
            )
        by_scene = _by_scene(results)
        refuse_split_scenes((s.path, s.size) for s in by_scene if len(by_scene[s]) < s.tile_count)
        # Sorted, so that the figure does not depend on which rank had which tile.
        scenes = [
            _put_together(scene, [tiles[window] for window in sorted(tiles)])
            for scene, tiles in sorted(by_scene.items())
        ]
        count = len(self.dataset_meta['classes'])
        if (largest := max(scene.found.labels.max(initial=0) for scene in scenes)) >= count:
            raise ValueError(
                f'the model has predicted class number {largest}, but the dataset has only '
                f"{count} classes: correct num_classes, or the dataset's metainfo"
            )
        return scenes


def _put_together(scene: _Scene, tiles: list[_ScoredTile]) -> WholeScene:
    parts = np.concatenate([tile.objects for tile in tiles])
    windows = np.array([tile.window for tile in tiles])
    _, firsts, owners = np.unique(parts[:, 0], return_index=True, return_inverse=True)
    objects = parts[firsts]
    areas = objects[:, 7] if objects.shape[1] > 7 else None  # Older --out files have none.
    points = objects[:, 8:] if objects.shape[1] > 8 else centres(objects[:, 1:5])
    truth = GroundTruth(objects[:, 1:5], objects[:, 5].astype(int), objects[:, 6] > 0, areas)
    found, members, _ = merge_tiles([(tile.window, tile.found) for tile in tiles], scene.size)
    extents = np.concatenate([tile.extents for tile in tiles])[firsts].astype(float)
    parts_cut = np.concatenate([tile.cut for tile in tiles]).tolist()
    cut = np.array([any(map(parts_cut.__getitem__, group)) for group in members], bool)

    if tiles[0].kind != 'boxes':
        pieces = defaultdict(list)
        outlines = (outline for tile in tiles for outline in tile.true_outlines or ())
        for owner, outline in zip(owners, outlines, strict=True):
            pieces[owner].append(outline)
        truth.outlines = np.array([union(np.array(pieces[n])) for n in range(len(objects))], object)
    ground = None
    if tiles[0].ground is not None:
        ground = shapely.union_all(shapely.from_wkb([tile.ground for tile in tiles]))
        truth = replace(truth, boxes=_as_shown(tiles, parts, owners))
        # Where the tiles end, as at a split's border, another scene may show more of an object.
        shown = shapely.union_all([shapely.box(x, y, x + w, y + h) for x, y, w, h in windows])
        shapely.prepare(shown)
        grown = found.boxes + np.array([-1, -1, 1, 1]) * EDGE
        cut |= ~shapely.covers(shown, shapely.box(*grown.T))
    transform, crs = tiles[0].georeference or (Affine.identity()[:6], None)
    placed = Grid(*scene.size, Affine(*transform), crs), truth, points, found
    files = np.unique(np.vstack([tile.files for tile in tiles]), axis=0)
    return WholeScene(
        scene.path,
        *placed,
        scene.id,
        windows,
        scene.mosaic,
        ground,
        extents,
        cut,
        files,
        tiles[0].kind,
    )


def _as_shown(tiles: list[_ScoredTile], parts: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Each object's box within the tiles. No detection can reach into the other part of a split."""
    windows = np.repeat([tile.window for tile in tiles], [len(t.objects) for t in tiles], axis=0)
    boxes = np.tile([np.inf, np.inf, -np.inf, -np.inf], (owners.max(initial=-1) + 1, 1))
    np.minimum.at(boxes[:, :2], owners, np.maximum(parts[:, 1:3], windows[:, :2]))
    np.maximum.at(boxes[:, 2:], owners, np.minimum(parts[:, 3:5], windows[:, :2] + windows[:, 2:]))
    return boxes


def _by_scene(results: list[_ScoredTile]) -> dict[_Scene, dict[Window, _ScoredTile]]:
    """Paths with one id are machines' copies of a scene, unless two of them gave the same tile."""
    paths = defaultdict(set)
    for tile in results:
        paths[tile.scene.id, tile.window].add(tile.scene.path)
    lookalikes = {scene_id for (scene_id, _), sources in paths.items() if len(sources) > 1}
    first_copies: dict[int, _Scene] = {}
    by_scene: dict[_Scene, dict[Window, _ScoredTile]] = defaultdict(dict)
    for tile in results:
        scene = tile.scene
        if scene.id in lookalikes:
            key = replace(scene, mosaic=fingerprint(scene.path))
        else:
            key = first_copies.setdefault(scene.id, scene)
        by_scene[key][tile.window] = tile
    return by_scene


def refuse_split_scenes(incomplete: Iterable[tuple[str, tuple[int, int]]]) -> None:
    """Takes the path and size of each scene that lacks tiles. Two halves would be scored apart."""
    halves = Counter((file_name(path).name, size) for path, size in incomplete)
    for (name, _), parts in halves.items():
        if parts > 1:
            raise ValueError(
                f'the ranks have seen different files or labels for the scene {name}: make the '
                'copies of the data the same on all machines'
            )
