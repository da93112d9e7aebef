"""Groups scenes into mosaics, and keeps apart those that show the same ground at other dates.

The scenes of a mosaic that lie on one pixel grid are joined into a surface, which is read as one.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise, product

import numpy as np
import shapely

from mmext.core.sizes import MIB
from mmext.geo.cache.reader import SceneReader
from mmext.geo.io.geometry import between_grids, moved, whole
from mmext.geo.io.grid import Grid
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import file_name
from mmext.geo.io.surface import Surface
from mmext.geo.targets.boxes import area, centres, intersection

from .adjoining import SAME_FRAME, Cluster, both_ways, clusters, grown, joined_scene
from .seams import Borders

_MOSTLY = 0.7  # Two scenes that share this much of the smaller one's valid pixels are dates.
_SAMPLES = 12  # Along each side, to find those pixels.
_READ_WHOLE = 64 * MIB
_PATCH, _JPEG_NOISE = 256, 0.08  # The latter as a share of the patch's spread.
_COMPARED = 16


def find_surfaces(
    scenes: Sequence[Scene], kind_of: Callable[[Scene], Hashable] | None = None
) -> list[Surface]:
    """Joins the scenes of one date and grid that meet. Any other scene is a surface by itself.

    A surface stands where the first of its pieces did, and is of one kind. ``kind_of`` is asked
    once of each scene that could be joined.
    """
    found = dict(enumerate(Surface.lone(scenes)))
    for surface in _joined(scenes, range(len(scenes))):
        kinds = defaultdict(list)
        for number in sorted(surface.members):
            kinds[kind_of and kind_of(scenes[number])].append(number)
        parts = (part for numbers in kinds.values() for part in _joined(scenes, numbers))
        for part in parts if len(kinds) > 1 else [surface]:
            for number in part.members:
                del found[number]
            found[min(part.members)] = part
    return [found[number] for number in sorted(found)]


def _joined(scenes: Sequence[Scene], numbers: Sequence[int]) -> Iterator[Surface]:
    for cluster in clusters([scenes[number] for number in numbers]):
        members = np.array(numbers)[cluster.members]
        files = [scenes[number] for number in members]
        if cluster.are_stacked.any():  # Only scenes that overlap can be told to be of two dates.
            cluster = cluster.take(np.equal(*np.array(mosaics(files))[cluster.pairs.T]))
        for places in grown(files, _without_rivals(files, cluster).tolist()):
            with suppress(ValueError):  # The CRS of a warp may suit each piece, but not the whole.
                yield Surface.of(
                    joined_scene(files, places), members[list(places)].tolist(), scenes
                )


def _without_rivals(files: Sequence[Scene], cluster: Cluster) -> np.ndarray:
    """The pairs to join, so that no surface hides much of a file under another picture."""
    pairs, rows = cluster.pairs, np.flatnonzero(cluster.hiding())

    @cache
    def differ(row: int) -> bool:
        return not _are_one_picture(*(files[number] for number in pairs[row]))

    # Chips of one grid overlap in a few ways, and a chip from elsewhere in others.
    ways = np.unique(cluster.frames[rows, 1], axis=0, return_index=True)[1]
    if not any(map(differ, np.r_[rows[:: len(rows) // _COMPARED + 1], rows[ways]].tolist())):
        return pairs
    differs = np.zeros(len(pairs), bool)
    differs[rows] = list(map(differ, rows.tolist()))
    others = cluster.take(differs)
    rivals = both_ways(others.pairs[others.hiding()].tolist())
    words = list(map(_words, files))
    alike = np.array([len(words[a] & words[b]) for a, b in pairs.tolist()])
    order = np.lexsort((-alike, ~cluster.are_in_line, differs))
    firsts = np.array(_grouped(len(files), pairs[order].tolist(), rivals))
    return pairs[np.equal(*firsts[pairs.T])]


def _words(scene: Scene) -> set[str]:
    return set(re.findall(r'[^\W_]+', '/'.join(file_name(scene.path).parts[-3:])))


def _grouped(
    count: int, pairs: Iterable[Sequence[int]], barred: Mapping[int, Iterable[int]]
) -> list[int]:
    """For each number, the first of its group. Pairs join in their order, unless that is barred."""
    group_of = [{number} for number in range(count)]
    for a, b in pairs:
        small, large = sorted((group_of[a], group_of[b]), key=len)
        if small is not large and all(large.isdisjoint(barred[number]) for number in small):
            large |= small
            for number in small:
                group_of[number] = large
    firsts: dict[int, int] = {}
    return [firsts.setdefault(id(group), number) for number, group in enumerate(group_of)]


def mosaics(scenes: Sequence[Scene]) -> list[int]:
    """For each scene, the first scene of its mosaic.

    Scenes that meet form a mosaic, unless it would then hold two dates of the same ground. A scene
    that meets several dates of its neighbour joins the date with the most similar path.
    """
    if len(scenes) == 1:
        return [0]
    # File by file, since two surfaces are two dates if any of their pieces are.
    owners = [n for n, scene in enumerate(scenes) for _ in range(len(scene.pieces) or 1)]
    files = [file for scene in scenes for file in scene.pieces.scenes or [scene]]
    dates, meetings = _relations(files, owners)
    words = list(map(_words, scenes))
    corners = [set(product(s.grid.bounds[::2], s.grid.bounds[1::2])) for s in scenes]

    def unlikeness(pair: tuple[int, int]) -> tuple:
        """Between paths that are as similar, chips of one grid come first."""
        a, b = pair
        return -len(words[a] & words[b]), corners[a].isdisjoint(corners[b]), pair

    meetings.sort(key=unlikeness)
    return _grouped(len(scenes), meetings, dates)


def _relations(
    scenes: Sequence[Scene], owners: list[int]
) -> tuple[dict[int, set[int]], list[tuple[int, int]]]:
    """For each owner of files, those that are other dates. And the pairs of owners that meet."""
    borders = Borders([scene.grid for scene in scenes])

    @cache
    def valid(number: int) -> shapely.Geometry:
        return _valid_area(scenes[number])

    @cache
    def frames_coincide(place: int, other: int) -> bool:
        grids = borders.grids[place], borders.grids[other]
        return not _only_meet(*grids) and _is_mostly(whole(grids[0]), whole(grids[1]), *grids)

    dates, meetings = defaultdict[int, set[int]](set), []
    for place, near in enumerate(borders.near):
        for other in near:
            pairs = product(borders.scenes_in[place], borders.scenes_in[other])
            for a, b in ((a, b) for a, b in pairs if owners[a] < owners[b]):
                grids = scenes[a].grid, scenes[b].grid
                coincide = frames_coincide(place, other) and _is_mostly(valid(a), valid(b), *grids)
                if coincide and not _are_one_picture(scenes[a], scenes[b]):
                    dates[owners[a]].add(owners[b])
                    dates[owners[b]].add(owners[a])
                else:
                    meetings.append((owners[a], owners[b]))
    return dates, meetings


def mosaic_ids(scenes: Sequence[Scene]) -> list[int]:
    """Like ``mosaics``, with ids that are the same on every machine and differ between datasets."""
    return [scenes[first].id + first for first in mosaics(scenes)]


def _only_meet(grid: Grid, other: Grid) -> bool:
    """A quick test for little overlap, which is enough for the scenes of an ordinary mosaic."""
    bounds = np.array([grid.bounds, other.bounds])
    overlap = area(intersection(bounds[:1], bounds[1:]))[0]
    return grid.crs == other.crs and overlap < area(bounds).min() / 4


def _is_mostly(ours: shapely.Geometry, theirs: shapely.Geometry, grid: Grid, other: Grid) -> bool:
    """Whether most of either area lies in the other. Each is in the pixels of its own grid."""
    if grid == other and ours == theirs:
        return not ours.is_empty
    both = ((ours, moved(theirs, other, grid)), (theirs, moved(ours, grid, other)))
    return any((shape & cover).area > _MOSTLY * shape.area for shape, cover in both)


def _are_one_picture(scene: Scene, other: Scene) -> bool:
    """Whether both are cut from one picture, like a row's last chip and the chip it overlaps."""
    if scene.grid == other.grid:
        return False
    frame = between_grids(np.array([whole(other.grid)]), other.grid, scene.grid)[0]
    corner = np.round(frame.bounds[:2]).astype(int)
    aligned = shapely.box(*corner, *np.add(corner, (other.grid.width, other.grid.height)))
    common = aligned & whole(scene.grid)
    is_same_frame = common.area > SAME_FRAME * (aligned | whole(scene.grid)).area
    if is_same_frame or frame.hausdorff_distance(aligned) > 0.1 or scene.channels != other.channels:
        return False
    low, high = np.reshape(common.bounds, (2, 2)).astype(int)
    size = np.minimum(high - low, _PATCH)
    start = (low + high - size) // 2
    with suppress(OSError):
        ours, theirs = (
            np.nan_to_num(SceneReader(chip).read(tuple(np.r_[at, size].tolist())).astype(float))
            for chip, at in ((scene, start), (other, start - corner))
        )
        errors, spread = ours - theirs, ours.std(axis=(0, 1)).mean()
        is_noise = abs(errors.mean()) <= abs(errors).mean() / 4 and abs(errors).max() <= spread
        return bool(is_noise and abs(errors).mean() <= _JPEG_NOISE * spread)
    return False


def _valid_area(scene: Scene) -> shapely.Geometry:
    """Two swaths of one pass share a frame, and each has nodata where the other has pixels."""
    reader, grid = SceneReader(scene), scene.grid
    xs, ys = (np.linspace(0, side, _SAMPLES + 1) for side in (grid.width, grid.height))
    cells = np.array([(x0, y0, x1, y1) for y0, y1 in pairwise(ys) for x0, x1 in pairwise(xs)])
    cols, rows = centres(cells).astype(int).T.tolist()
    is_valid = np.ones(len(cells), bool)
    with suppress(OSError):  # The damage is reported when a tile is read there.
        if scene.decoded_bytes <= _READ_WHOLE:
            valid = reader.valid_pixels((0, 0, grid.width, grid.height))
            is_valid = is_valid if valid is None else valid[rows, cols]
        elif not scene.sequential:  # Each sample would decode such a scene anew.
            places = zip(cols, rows, strict=True)
            is_valid = np.array([reader.has_valid_pixel((*at, 1, 1)) for at in places])
    return whole(grid) if is_valid.all() else shapely.union_all(shapely.box(*cells[is_valid].T))
