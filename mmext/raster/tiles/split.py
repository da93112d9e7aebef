"""Divides the ground, and not the files, between training and validation.

Ground that several scenes show belongs to the largest of them. Each scene's own ground is cut into
cells, and a hash of the seed and of where a cell lies gives the order in which validation takes them.
The cells are as large as the share allows, so small scenes go whole to one part. Nothing here
depends on the tiles, on the order of the scenes, or on the folder that holds them.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import shapely

from mmext.core.options import share, whole_number
from mmext.raster.scenes.geometry import polygonal
from mmext.raster.scenes.grid import Grid
from mmext.raster.scenes.ground import moved, neighbours, pixel_metres, whole
from mmext.raster.scenes.scene import fingerprint

_PARTS = ('train', 'val')
_LARGEST_CELL, _HALVINGS = 2048, 7  # Its side, in pixels.
_TOLERANCE = 0.3  # Of the smaller part's share.
_SEAM = 0.01  # In pixels. Areas that meet may lie this far apart after a change of CRS.


class GroundSplit(NamedTuple):
    part: str
    val: float = 0.2
    seed: int = 0

    @classmethod
    def checked(cls, options: Mapping) -> 'GroundSplit':
        if set(options) - set(cls('')._asdict()) or options.get('part') not in _PARTS:
            raise ValueError(
                f'split={dict(options)} must have a part, one of {_PARTS}, and may have val and '
                "seed, as in dict(part='train', val=0.2, seed=0)"
            )
        part, val, seed = cls(**options)
        if share(val, 'split.val') in (0, 1):
            raise ValueError(f'split.val={val} leaves one part empty: give a share such as 0.2')
        return cls(part, float(val), whole_number(seed, 'split.seed', least=0))


class _Cell(NamedTuple):
    turn: int
    scene: int
    shape: shapely.Geometry
    weight: float  # Its surveyed ground, in square metres.


def val_ground(
    grids: Sequence[Grid],
    names: Sequence[str],
    surveyed: Sequence[shapely.Geometry],
    split: GroundSplit,
) -> list[shapely.Geometry]:
    """What belongs to validation in each scene's pixels.

    Args:
        names: Of the files. They tell apart only the scenes that have no georeference.
        surveyed: The area of each scene by which the share is measured.
    """
    near, metres = neighbours(grids), list(map(pixel_metres, grids))
    rank = [
        (-float(f'{grid.width * grid.height * size**2:.3g}'), grid.bounds, size, names[n], n)
        for n, (grid, size) in enumerate(zip(grids, metres, strict=True))
    ]

    def seen_from(n: int, areas: Sequence[shapely.Geometry], others: list[int]) -> shapely.Geometry:
        return _joined([moved(areas[other], grids[other], grids[n]) for other in others])

    wholes, numbers = list(map(whole, grids)), range(len(grids))
    own = [
        wholes[n] - seen_from(n, wholes, [m for m in near[n] if rank[m] < rank[n]]) for n in numbers
    ]
    wanted = [polygonal(own[n] & seen_from(n, surveyed, [n, *near[n]])) for n in numbers]
    salts = _salts(grids, names, split.seed)

    trials = []
    largest = 2 ** round(math.log2(_LARGEST_CELL * float(np.median(metres))))
    for side in (largest / 2**halving for halving in range(_HALVINGS)):
        cells = [
            _Cell(fingerprint(salts[n], centre), n, own[n] & box, area * metres[n] ** 2)
            for n in numbers
            for box, centre, area in _cells(grids[n], side / metres[n], wanted[n])
        ]
        trials.append(_taken(sorted(cells, key=lambda cell: cell[:2]), split.val))
        if trials[-1][0] <= _TOLERANCE:
            break
    chosen: list[list[shapely.Geometry]] = [[] for _ in grids]
    for cell in min(trials, key=lambda trial: trial[0])[1]:
        chosen[cell.scene].append(cell.shape)
    own_val = list(map(_joined, chosen))
    return [seen_from(n, own_val, [n, *near[n]]) for n in numbers]


def _joined(areas: list[shapely.Geometry]) -> shapely.Geometry:
    grown = shapely.buffer(shapely.union_all(areas), _SEAM, join_style='mitre')
    return shapely.buffer(grown, -_SEAM, join_style='mitre')


def _salts(grids: Sequence[Grid], names: Sequence[str], seed: int) -> list[tuple]:
    seen, salts = Counter[str](), []
    for grid, name in zip(grids, names, strict=True):
        seen[name] += 1
        salts.append((seed, name, seen[name]) if grid.transform.is_identity else (seed,))
    return salts


def _cells(grid: Grid, side: float, wanted: shapely.Geometry) -> list[tuple]:
    """Each that has some of ``wanted``: its box, its centre on the map, and how much it has."""
    xs, ys = (
        np.linspace(0, length, min(length, max(1, round(length / side))) + 1).round()
        for length in (grid.width, grid.height)
    )
    places = {
        (col, row)
        for part in shapely.get_parts(wanted)
        if not part.is_empty
        for col in _spanned(xs, *part.bounds[::2])
        for row in _spanned(ys, *part.bounds[1::2])
    }
    found = []
    for col, row in places:
        bounds = xs[col], ys[row], xs[col + 1], ys[row + 1]
        if (area := shapely.clip_by_rect(wanted, *bounds).area) >= 1:
            x, y = grid.transform * (sum(bounds[::2]) / 2, sum(bounds[1::2]) / 2)
            found.append((shapely.box(*bounds), f'{x:.6f} {y:.6f}', round(area)))
    return found


def _spanned(edges: np.ndarray, low: float, high: float) -> range:
    first, last = int(edges.searchsorted(low, 'right')) - 1, int(edges.searchsorted(high))
    return range(max(first, 0), min(last, len(edges) - 1))


def _taken(cells: list[_Cell], val: float) -> tuple[float, list[_Cell]]:
    """By how much they miss the share, and the cells for validation."""
    total = math.fsum(cell.weight for cell in cells) or 1
    lacking, scale, taken = val * total, min(val, 1 - val) * total, []
    for cell in cells:
        if cell.weight < 1.999 * lacking:  # Short of 2, so that rounding decides no tie.
            taken.append(cell)
            lacking -= cell.weight
        elif abs(lacking) <= _TOLERANCE * scale:  # Going on would only gather slivers.
            break
    return round(abs(lacking) / scale, 6), taken
