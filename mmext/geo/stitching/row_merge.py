"""Merges a scene's tiles from the top down, so that only a band of them is in memory."""

from collections.abc import Iterable, Iterator

import numpy as np
import shapely

from mmext.geo.tiling.windows import Tiling

from .links import EDGE
from .merge import Detections, merged
from .object_store import SceneObjects
from .tile_results import Seen

_AT_A_TIME = 20_000  # Detections. A row of tiles with more is still merged as one.


def sweep(
    parts: Iterable[Seen], tiling: Tiling, score_thr: float, at_a_time: int = _AT_A_TIME
) -> Iterator[SceneObjects]:
    """Those that reach ``score_thr``, and weaker ones that are cut. ``parts`` come in order."""
    held, count, settled_rows = list[Seen](), 0, 0
    for part in (part for part in parts if len(part.rows)):
        held.append(part)
        count += len(part.rows)
        row = int(part.rows['tile'][-1]) // len(tiling.cols)
        if count >= at_a_time and row > settled_rows:
            objects, rest = _settle(Seen.joined(held), tiling, score_thr, tiling.rows[row])
            yield objects
            held, count, settled_rows = [rest], 0, row
    if len((rest := Seen.joined(held)).rows):
        yield _settle(rest, tiling, score_thr, np.inf)[0]


def _settle(seen: Seen, tiling: Tiling, score_thr: float, line: float) -> tuple[SceneObjects, Seen]:
    """The objects that no tile from ``line`` down can have a part of, and the others' detections."""
    numbers, starts, tile_of = np.unique(seen.rows['tile'], return_index=True, return_inverse=True)
    windows = tiling.windows(numbers)
    tiles = [
        (window, Detections(own['box'].astype(float), own['score'].astype(float), own['label']))
        for window, own in zip(windows.tolist(), np.split(seen.rows, starts[1:]), strict=True)
    ]
    size = tiling.cols[-1] + tiling.width, tiling.rows[-1] + tiling.height
    found, parts, owners = merged(tiles, size)

    is_open, cut = np.zeros((2, len(parts)), bool)
    bottoms = windows[tile_of, 1] + seen.rows['box'][:, 3].clip(0)
    is_open[owners[bottoms >= line - 2 * EDGE]] = True
    shaping = np.array([part for own in parts for part in own], int)
    cut[owners[shaping[seen.rows['cut'][shaping]]]] = True
    # The threshold applies after merging, as in the metric: a weak part still belongs to its object.
    kept = np.flatnonzero(~is_open & (cut | (found.scores >= np.float32(score_thr))))
    outlines = np.array([_outline(seen.outlines, parts[row]) for row in kept], object)
    return SceneObjects(found.take(kept), cut[kept], outlines), seen.where(is_open[owners])


def _outline(outlines: np.ndarray, parts: list[int]) -> bytes | None:
    if len(parts) == 1:
        return outlines[parts[0]]
    whole = shapely.union_all(shapely.from_wkb(outlines[parts]))
    return None if whole.is_empty else whole.wkb
