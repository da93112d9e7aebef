"""Moves the labels of a surface's files onto it, and makes one object of what several show."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import shapely

from .cache.reader import SceneReader
from .io.geometry import apply_affine, polygonal, whole
from .io.scene import Scene
from .io.surface import Surface
from .labels.aoi import within
from .labels.label_source import Objects
from .stitching.cut_outlines import overlap_iou, seam_iou
from .stitching.seams import GAP, Sightings, groups, similarity_of
from .targets.boxes import area, centres, intersection, touching

_GROWN = np.array([-1, -1, 1, 1])
_NEAR = 2  # Pixels by which a point may miss a file that shows it.
_SURE = 0.5  # With this IoU at their files' edges, two parts are one, whatever their boxes.
_NOISE = 0.25  # Of the pixels' spread. A mean difference above this is another picture.


def surface_objects(
    surface: Surface, by_file: Sequence[Objects], min_visible: float
) -> tuple[Objects, int]:
    """The objects, and how many are ignored since another picture hides them.

    ``by_file`` has the objects of each of ``surface.members``, in that file's pixels.
    """
    if len(by_file) == 1:
        return by_file[0], 0
    counts = [len(part.labels) for part in by_file]
    pairs = zip(by_file, surface.shifts, strict=True)
    objects = Objects.joined([_shifted(part, shift) for part, shift in pairs if len(part.labels)])
    if objects.ids is None:
        return objects, 0
    # A label file that several files share gives each of them the same label.
    _, firsts, rows = np.unique(objects.ids, return_index=True, return_inverse=True)
    seen_by = defaultdict[int, set[int]](set)
    for row, piece in zip(rows, np.repeat(np.arange(len(counts)), counts), strict=True):
        seen_by[row].add(piece)
    objects, frames = objects.take(firsts), surface.scene.pieces.frames
    kept, hidden = np.ones(len(firsts), bool), 0
    for group in groups(_alike(objects, seen_by, frames), seen_by):
        kept[group], best = False, _merge(objects, np.array(group))
        kept[best], seen_by[best] = True, set().union(*(seen_by[row] for row in group))
    rows, pieces = touching(np.tile(centres(objects.boxes), 2), frames).tolist()
    for row in {row for row, piece in zip(rows, pieces, strict=True) if piece not in seen_by[row]}:
        if kept[row] and _is_hidden(objects.boxes[row], surface.scene, min(seen_by[row])):
            objects.crowd[row], hidden = True, hidden + 1
    return _without_gaps(objects.take(kept), surface.scene, min_visible), hidden


def _shifted(objects: Objects, shift: Sequence[float]) -> Objects:
    scale, offset = np.tile((shift[0], shift[4]), 2), np.tile((shift[2], shift[5]), 2)
    outlines = shapely.transform(apply_affine(objects.outlines, shift), lambda xy: xy.round(4))
    return replace(objects, boxes=(objects.boxes * scale + offset).round(4), outlines=outlines)


def _alike(objects: Objects, seen_by: dict[int, set[int]], frames: np.ndarray) -> np.ndarray:
    """The pairs of labels that may be one object, the most alike first."""
    pieces_near = np.bincount(touching(objects.boxes + _GROWN * GAP, frames)[0])
    rows = np.flatnonzero(pieces_near > 1)
    assert objects.clipped is not None
    at_seams = Sightings(objects.boxes[rows], objects.labels[rows], objects.clipped[rows])
    one, other, similarity = similarity_of(at_seams, at_seams)
    by_boxes = zip(rows[one].tolist(), rows[other].tolist(), similarity.tolist(), strict=True)
    alike = {(a, b): value for a, b, value in by_boxes if a < b}
    alike |= _by_outlines(objects, rows, seen_by, frames, alike)
    ranked = sorted(filter(alike.get, alike), key=lambda pair: (-alike[pair], pair))
    pairs = np.array(ranked, int).reshape(-1, 2)
    middles = centres(objects.boxes)

    def is_in_sight(row: int, of: int) -> bool:
        """A point's box is made up. Two points on either side of a seam are two objects."""
        near = frames[list(seen_by[of])] + _GROWN * _NEAR
        is_inside = ((near[:, :2] <= middles[row]) & (middles[row] <= near[:, 2:])).all(axis=1)
        return objects.outlines[row] is not None or bool(is_inside.any())

    are_apart = shapely.distance(*objects.outlines[pairs.T]) > GAP
    fits = [is_in_sight(a, b) and is_in_sight(b, a) for a, b in pairs.tolist()]
    return pairs[np.array(fits, bool) & ~are_apart]


def _by_outlines(
    objects: Objects,
    rows: np.ndarray,
    seen_by: dict[int, set[int]],
    frames: np.ndarray,
    by_boxes: dict[tuple[int, int], float],
) -> dict[tuple[int, int], float]:
    """Better similarities for cut outlines: the box of a sliver fits a neighbour's just as well."""
    assert objects.clipped is not None
    rows = rows[objects.clipped[rows]]
    outlines, similarity = objects.outlines, {}
    one, other = pairs = rows[touching(objects.boxes[rows] + _GROWN * GAP, objects.boxes[rows])]
    pairs = pairs[:, (one < other) & (objects.labels[one] == objects.labels[other])]
    are_boxes = np.isclose(shapely.area(outlines[pairs]), area(objects.boxes)[pairs]).all(axis=0)
    for a, b in pairs[:, ~are_boxes].T.tolist():
        if not seen_by[a].isdisjoint(seen_by[b]):
            continue
        (common,) = intersection(*(frames[[min(seen_by[row])]] for row in (a, b)))
        sides, usual = common[2:] - common[:2], by_boxes.get((a, b), 0)
        if sides.min() > 1:  # Resampled frames are rounded.
            iou = overlap_iou(outlines[[a, b]], common)
            similarity[a, b] = 2 + iou if iou >= _SURE else usual / 3
        elif sides.max() <= 1:  # They share only a corner.
            similarity[a, b] = 0
        elif (along := seam_iou(outlines[[a, b]], int(sides.argmin()))) is not None:
            similarity[a, b] = along if usual or along >= _SURE else 0
    return similarity


def _merge(objects: Objects, group: np.ndarray) -> int:
    """Returns the row of the group that now has the whole object."""
    boxes, outlines, clipped = objects.boxes[group], objects.outlines[group], objects.clipped
    assert clipped is not None and objects.areas is not None
    best = int(group[np.lexsort((-area(boxes), clipped[group], objects.crowd[group]))[0]])
    if not clipped[best]:
        return best
    around = np.r_[boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)]
    outlines = polygonal(outlines[shapely.is_geometry(outlines)])
    if np.allclose(shapely.area(outlines), area(shapely.bounds(outlines))):  # They are boxes.
        outline = shapely.box(*around)
    elif (outline := shapely.union_all(outlines)).geom_type != 'Polygon':
        # Each part was drawn up to its own side of the seam.
        closed = outline.buffer(GAP / 2, join_style='mitre').buffer(-GAP / 2, join_style='mitre')
        outline = polygonal((outline | closed) & shapely.box(*around))
    objects.areas[best] *= outline.area / max(objects.outlines[best].area, 1e-9)
    objects.boxes[best], objects.outlines[best] = around, outline
    return best


def _is_hidden(box: np.ndarray, surface: Scene, piece: int) -> bool:
    """Whether another picture covers a piece's object, as when a car has left between flights."""
    (file, col, row), frame = surface.pieces[piece], surface.pieces.frames[piece]
    bounds = np.r_[np.floor(box[:2]), np.ceil(box[2:])].astype(int) + _GROWN * _NEAR
    left, top, right, bottom = bounds.clip(np.tile(frame[:2], 2), np.tile(frame[2:], 2)).tolist()
    with suppress(OSError):  # The damage is reported when a tile is read there.
        size = right - left, bottom - top
        own = np.nan_to_num(SceneReader(file).read((left - col, top - row, *size)).astype(float))
        shown = np.nan_to_num(SceneReader(surface).read((left, top, *size)))
        return bool(abs(own - shown).mean() > _NOISE * own.std(axis=(0, 1)).mean())
    return False


def _without_gaps(objects: Objects, scene: Scene, min_visible: float) -> Objects:
    """Cuts objects at the gaps. At the outer edge, the tiles do so."""
    ground = scene.pieces.outline()
    shapely.prepare(ground)
    at_edge = ~shapely.covers(ground, shapely.box(*(objects.boxes + _GROWN * GAP / 2).T))
    gaps = whole(scene.grid) - ground
    shapely.prepare(gaps)
    shapes = shapely.box(*objects.boxes.T)
    is_cut = shapely.intersects(gaps, shapes) & ~shapely.touches(gaps, shapes)
    is_point = ~shapely.is_geometry(objects.outlines)
    # Only at an edge may another scene have more of an object.
    objects = replace(objects, clipped=objects.clipped & at_edge | is_cut & ~is_point)
    cut = within(objects.take(is_cut), ground, min_visible, cut=True)
    assert objects.ids is not None and cut.ids is not None
    rows = objects.ids.searchsorted(cut.ids)
    objects.crowd[rows], is_cut[rows] = cut.crowd, False
    areas = ~is_point[rows]  # A point keeps its box, whose centre is its place.
    objects.boxes[rows[areas]], objects.outlines[rows[areas]] = (
        cut.boxes[areas],
        cut.outlines[areas],
    )
    return objects.take(~is_cut)
