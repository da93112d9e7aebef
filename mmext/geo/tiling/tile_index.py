"""The objects that each tile shows, as boxes and outlines in flat arrays.

Forked workers share arrays, whereas reading Python objects copies their pages into each worker.
"""

import math
from dataclasses import dataclass, fields, replace
from itertools import pairwise

import numpy as np
import shapely
import torch

from mmext.core.memory_file import MappedArray, MemoryFile
from mmext.geo.io.geometry import polygonal
from mmext.geo.io.grid import Grid
from mmext.geo.labels.label_source import Objects

from .windows import Tiling, pairs_meeting

# Shapes take ten times the memory of their arrays, so only this many are alive at a time.
_VERTICES_AT_A_TIME = 200_000


@dataclass
class TileIndex:
    """An *instance* is the part of an object in one tile.

    The instances of tile ``t`` are rows ``instance_ends[t]`` to ``instance_ends[t + 1]`` of the
    arrays of instances. The other ``*_ends`` arrays work in the same way.
    """

    # A row for each tile.
    windows: np.ndarray
    instance_ends: np.ndarray
    # A row for each instance.
    objects: np.ndarray  # The number of its object within the scene.
    boxes: np.ndarray
    ignored: np.ndarray
    ring_ends: np.ndarray
    # A row for each ring of an outline, and for each vertex.
    vertex_ends: np.ndarray
    vertices: np.ndarray
    # A row for each scene.
    object_ends: np.ndarray
    tile_ends: np.ndarray
    # A row for each object.
    object_boxes: np.ndarray  # Clipped to the scene.
    object_labels: np.ndarray
    object_ignored: np.ndarray
    object_areas: np.ndarray  # What makes it small, medium or large.
    object_centres: np.ndarray  # Keeps a point's place if the scene cuts its box. May be empty.
    # For joining objects across scenes: the unclipped box, the visible share divided by
    # min_visible, ``Objects.crowd`` and ``Objects.clipped``.
    object_extents: np.ndarray

    @classmethod
    def among(cls, arrays: dict[str, np.ndarray]) -> 'TileIndex':
        return cls(**{f.name: arrays[f.name] for f in fields(cls)})

    def scene_of(self, tiles: int | np.ndarray) -> np.ndarray:
        return self.tile_ends.searchsorted(tiles, side='right') - 1

    def objects_of(self, tile: int, scene: int) -> tuple[slice, np.ndarray]:
        """Where a tile's instances are, and where their objects are."""
        run = slice(*self.instance_ends[tile : tile + 2].tolist())
        return run, self.objects[run] + self.object_ends[scene]

    def whole_objects(self, tile: int, scene: int) -> np.ndarray:
        """A row for each of a tile's objects: number, scene box, label, ignored, area, centre."""
        run, objects = self.objects_of(tile, scene)
        facts = (self.object_boxes, self.object_labels, self.object_ignored, self.object_areas)
        centres = [self.object_centres] if len(self.object_centres) else []
        columns = (array[objects] for array in (*facts, *centres))
        return np.column_stack([self.objects[run], *columns])

    def instances(self, tile: int, scene: int) -> list[dict]:
        """Each has its outline as ``mask``, and that outline's upright bounds as ``bbox``."""
        run, objects = self.objects_of(tile, scene)
        if not len(objects):
            return []
        ring_ends = self.ring_ends[run.start : run.stop + 1]
        vertex_ends = self.vertex_ends[ring_ends[0] : ring_ends[-1] + 1]
        vertices = self.vertices[vertex_ends[0] : vertex_ends[-1]]
        facts = self.boxes[run], self.object_labels[objects], self.ignored[run]
        return _as_dicts(*facts, ring_ends - ring_ends[0], vertex_ends - vertex_ends[0], vertices)

    def __getstate__(self) -> dict:
        arrays = {f.name: getattr(self, f.name) for f in fields(self)}
        if not MemoryFile.can_be_sent() or isinstance(self.windows, MappedArray):
            return arrays
        # Spawned workers get tensors as shared memory, where arrays would be copied.
        if not hasattr(self, '_shared'):
            self._shared = {
                name: torch.from_numpy(array.copy()).share_memory_()
                for name, array in arrays.items()
            }
            self.__setstate__(self._shared)
        return self._shared

    def __setstate__(self, state: dict) -> None:
        vars(self).update({name: np.asanyarray(array) for name, array in state.items()})


def _as_dicts(
    boxes: np.ndarray,
    labels: np.ndarray,
    ignored: np.ndarray,
    ring_ends: np.ndarray,
    vertex_ends: np.ndarray,
    vertices: np.ndarray,
) -> list[dict]:
    numbers = vertices.ravel().tolist()
    rings = [numbers[start:end] for start, end in pairwise((2 * vertex_ends).tolist())]
    columns = boxes.tolist(), labels.tolist(), ignored.tolist(), pairwise(ring_ends.tolist())
    return [
        dict(
            bbox=[x0, y0, x1, y1],
            bbox_label=label,
            ignore_flag=int(flag),
            mask=rings[start:end] or [[x0, y0, x1, y0, x1, y1, x0, y1]],
        )
        for (x0, y0, x1, y1), label, flag, (start, end) in zip(*columns, strict=True)
    ]


def instances_in(objects: Objects, window: np.ndarray, min_visible: float) -> list[dict]:
    """Like ``TileIndex.instances``, for any window."""
    if not len(objects.boxes):
        return []
    numbers = np.arange(len(objects.boxes))
    found = _instances(_mended(objects), numbers, np.zeros_like(numbers), window[None], min_visible)
    found = joined([found])
    rings = found['ring_ends'], found['vertex_ends'], found['vertices']
    return _as_dicts(found['boxes'], objects.labels[found['objects']], found['ignored'], *rings)


def ignored_pixels(instances: list[dict], width: int, height: int) -> np.ndarray | None:
    """The pixels of a tile's ignored instances, except within the boxes of the other instances."""
    if not any(i['ignore_flag'] for i in instances):
        return None
    import cv2

    pixels = np.zeros((height, width), np.uint8)
    for ring in (ring for i in instances if i['ignore_flag'] for ring in i['mask']):
        cv2.fillPoly(pixels, [np.rint(np.reshape(ring, (-1, 2)) - 0.5).astype(np.int32)], 1)
    for left, top, right, bottom in (i['bbox'] for i in instances if not i['ignore_flag']):
        pixels[int(top) : math.ceil(bottom), int(left) : math.ceil(right)] = 0
    return pixels > 0


def joined(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Joins all scenes' arrays, and accumulates the counts in ``*_ends``. Empties ``parts``."""
    arrays = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
    for name, counts in arrays.items():
        if name.endswith('_ends'):
            arrays[name] = np.concatenate([[0], np.cumsum(counts)])
    return arrays


def index_scene(
    grid: Grid,
    objects: Objects,
    size: int,
    overlap: int,
    min_visible: float,
    windows: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """One scene's arrays of a ``TileIndex``. ``windows``, if given, replace the regular tiling."""
    tiling, count = Tiling.of(grid, size, overlap), len(objects.boxes)
    if windows is None:
        windows, (all_tiles, all_numbers) = tiling.windows(), tiling.meeting(objects.boxes)
    else:
        all_tiles, all_numbers = pairs_meeting(windows, objects.boxes)
    objects = _mended(objects)
    vertices = np.cumsum(shapely.get_num_coordinates(objects.outlines)[all_numbers].clip(5, 1000))
    cuts = np.flatnonzero(np.diff(vertices // _VERTICES_AT_A_TIME)) + 1
    chunks = zip(np.split(all_tiles, cuts), np.split(all_numbers, cuts), strict=True)
    parts = [_instances(objects, numbers, tiles, windows, min_visible) for tiles, numbers in chunks]
    arrays = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}

    whole = np.tile([0, 0, grid.width, grid.height], (count, 1))
    object_boxes, _, object_visible = _clip(objects, np.arange(count), whole)
    areas = np.prod(object_boxes[:, 2:] - object_boxes[:, :2], axis=1)
    if objects.areas is not None:
        areas = np.where(objects.areas > 0, objects.areas, areas)
    centred = np.where(shapely.is_geometry(objects.outlines)[:, None], object_boxes, objects.boxes)
    clipped = np.zeros(count) if objects.clipped is None else objects.clipped
    extents = objects.boxes, object_visible / max(min_visible, 1e-6), objects.crowd, clipped
    return dict(
        windows=windows,
        instance_ends=np.bincount(arrays.pop('tiles'), minlength=len(windows)),
        **arrays,
        object_ends=np.array([count]),
        tile_ends=np.array([len(windows)]),
        object_boxes=object_boxes,
        object_labels=objects.labels,
        object_ignored=objects.crowd | (object_visible < min_visible),
        object_areas=areas,
        object_centres=(centred[:, :2] + centred[:, 2:]) / 2,
        object_extents=np.column_stack(extents).astype(np.float32),
    )


def _mended(objects: Objects) -> Objects:
    """Reprojection and rounding can bend an outline so that it crosses itself."""
    outlines = objects.outlines.copy()
    bent = shapely.is_geometry(outlines) & ~shapely.is_valid(outlines)
    outlines[bent] = polygonal(outlines[bent])
    return replace(objects, outlines=outlines)


def _instances(
    objects: Objects,
    numbers: np.ndarray,
    tiles: np.ndarray,
    windows: np.ndarray,
    min_visible: float,
) -> dict[str, np.ndarray]:
    boxes, outlines, visible = _clip(objects, numbers, windows[tiles])
    shown = visible > 0
    tiles, numbers, origins = tiles[shown], numbers[shown], windows[tiles[shown], :2]
    ring_counts, vertex_counts, vertices = _rings(outlines[shown], origins)
    return dict(
        tiles=tiles,
        objects=numbers.astype(np.int32),
        boxes=boxes[shown] - np.tile(origins, 2),
        ignored=objects.crowd[numbers] | (visible[shown] < min_visible),
        ring_ends=ring_counts,
        vertex_ends=vertex_counts,
        vertices=vertices,
    )


def _clip(
    objects: Objects, numbers: np.ndarray, windows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The box, the outline and the visible share of each numbered object in its window."""
    low, high = windows[:, :2], windows[:, :2] + windows[:, 2:]
    full, outlines = objects.boxes[numbers], objects.outlines[numbers]
    boxes = np.clip(full, np.tile(low, 2), np.tile(high, 2))
    area, full_area = (np.prod(b[:, 2:] - b[:, :2], axis=1) for b in (boxes, full))
    visible = area / np.maximum(full_area, 1e-12)

    cut = np.flatnonzero((boxes != full).any(axis=1) & shapely.is_geometry(outlines))
    whole = outlines[cut]
    parts = shapely.intersection(whole, shapely.box(*low[cut].T, *high[cut].T))
    mixed = shapely.get_type_id(parts) == shapely.GeometryType.GEOMETRYCOLLECTION
    parts[mixed] = polygonal(parts[mixed])
    outlines[cut] = parts
    visible[cut] = shapely.area(parts) / np.maximum(shapely.area(whole), 1e-12)
    showing = visible[cut] > 0
    boxes[cut[showing]] = shapely.bounds(parts[showing])
    return boxes, outlines, visible


def _rings(outlines: np.ndarray, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """COCO's polygons: the rings of each outline, the vertices of each ring, and the vertices.

    They cannot have holes, so a hole is joined to its shell by a path that goes there and back.
    """
    polygons, owners = shapely.get_parts(outlines, return_index=True)
    vertices, polygon_of = shapely.get_coordinates(polygons, return_index=True)
    vertices -= origins[owners[polygon_of]]
    counts = shapely.get_num_coordinates(polygons)
    holes = shapely.get_num_interior_rings(polygons)
    starts = np.cumsum(counts) - counts
    places, returns = [], []
    for holed in np.flatnonzero(holes):
        ends = np.cumsum(shapely.get_num_coordinates(shapely.get_rings(polygons[holed])))
        places += (starts[holed] + ends[1:]).tolist()
        returns += [starts[holed]] * holes[holed]
    vertices = np.insert(vertices, places, vertices[returns], axis=0)
    return np.bincount(owners, minlength=len(outlines)), counts + holes, vertices.astype(np.float32)
