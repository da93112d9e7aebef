"""The predicted and the true classes of whole scenes, put together from their scored tiles."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from rasterio import Affine, features

from mmext.geo.io.geometry import NOWHERE, apply_affine, mask_outline, moved, whole
from mmext.geo.io.grid import Grid, Window
from mmext.geo.stitching.blending import NO_CLASS, Votes, blend, class_probabilities, common_part
from mmext.geo.stitching.seams import Borders
from mmext.geo.tiling.windows import as_boxes

from .scene_metric import refuse_split_scenes

_BLOCK = 2048  # A scene is put together this many pixels a side at a time.


@dataclass(frozen=True)
class _ScoredScene:
    id: int
    grid: Grid
    mosaic: int
    tile_count: int


@dataclass(frozen=True)
class ClassTile:
    """Its pixels are compressed, since the first rank holds all tiles of a validation."""

    scene: _ScoredScene
    path: str
    window: Window
    votes: bytes
    truth: bytes

    @classmethod
    def of(cls, sample: Mapping) -> 'ClassTile':
        window, truth = sample['window'], sample['true_classes']
        shares = class_probabilities(sample['seg_logits']['data'], sample['pred_sem_seg']['data'])
        alone = np.ones(truth.shape, bool)
        for other in sample['other_windows'].tolist():
            alone[common_part(window, other)[0]] = False
        votes = Votes.of(shares, window, truth != NO_CLASS, alone).to_bytes()
        (scene_id, *size), (transform, crs) = sample['scene'], sample['georeference']
        grid = Grid(size[0], size[1], Affine(*transform), crs)
        scene = _ScoredScene(scene_id, grid, sample['mosaic'], sample['scene_tiles'])
        path = sample.get('scene_path') or sample.get('img_path', '')
        return cls(scene, path, window, votes, zlib.compress(truth.tobytes(), 1))

    @property
    def true_classes(self) -> np.ndarray:
        return np.frombuffer(zlib.decompress(self.truth), np.uint8).reshape(self.window[:1:-1])


class ClassMaps:
    """One scene. Both of its maps have ``NO_CLASS`` wherever it is not scored."""

    def __init__(self, tiles: Sequence[ClassTile]) -> None:
        self.tiles, scene = tiles, tiles[0].scene
        self.id, self.grid, self.mosaic = scene.id, scene.grid, scene.mosaic
        self.is_whole = len(tiles) >= scene.tile_count
        self._windows = np.array([tile.window for tile in tiles])
        self._tree = shapely.STRtree(as_boxes(self._windows))
        self._scored_elsewhere: shapely.Geometry = NOWHERE

    def tiles_in(self, area: Window) -> list[ClassTile]:
        return [self.tiles[n] for n in self._tree.query(as_boxes(np.array([area]))[0])]

    def blocks(self) -> Iterator[Window]:
        """Windows that have each pixel of the tiles once."""
        low, high = self._windows[:, :2], self._windows[:, :2] + self._windows[:, 2:]
        spans = np.unique(np.hstack([low // _BLOCK, (high - 1) // _BLOCK + 1]), axis=0).tolist()
        places = {(y, x) for x0, y0, x1, y1 in spans for y in range(y0, y1) for x in range(x0, x1)}
        for row, col in (np.multiply(place, _BLOCK).tolist() for place in sorted(places)):
            yield col, row, min(_BLOCK, self.grid.width - col), min(_BLOCK, self.grid.height - row)

    def read(self, area: Window) -> tuple[np.ndarray, np.ndarray]:
        """The predicted classes, and the true ones."""
        tiles, truth = self.tiles_in(area), np.full(area[:1:-1], NO_CLASS, np.uint8)
        predicted = blend((Votes.from_bytes(tile.votes) for tile in tiles), area)
        for tile in tiles:
            in_tile, in_area = common_part(tile.window, area)
            truth[in_area] = tile.true_classes[in_tile]
        if not self._scored_elsewhere.is_empty:
            place = truth.shape, Affine.translation(*area[:2])
            taken = features.geometry_mask([self._scored_elsewhere], *place, invert=True)
            predicted[taken] = truth[taken] = NO_CLASS
        return predicted, truth

    def give_way_to(self, other: 'ClassMaps') -> None:
        """Leaves out the ground that ``other`` scores."""
        theirs = other.scored_ground(moved(whole(self.grid), self.grid, other.grid))
        self._scored_elsewhere |= moved(theirs, other.grid, self.grid)

    def scored_ground(self, near: shapely.Geometry) -> shapely.Geometry:
        """The pixels with a label, of the tiles that meet ``near``."""
        shapes = []
        for tile in (self.tiles[n] for n in self._tree.query(near, 'intersects')):
            outline = np.array([mask_outline(tile.true_classes != NO_CLASS)])
            shapes += list(apply_affine(outline, Affine.translation(*tile.window[:2])))
        return shapely.union_all(shapely.buffer(shapes, 0))


def class_maps(tiles: Sequence[ClassTile]) -> list[ClassMaps]:
    """The scenes of these tiles. Ground that several of one date show is left to the first."""
    by_scene = defaultdict[int, dict[Window, ClassTile]](dict)
    for tile in tiles:
        by_scene[tile.scene.id][tile.window] = tile
    # Sorted, so that the figures do not depend on which rank had which tile.
    scenes = [ClassMaps([own[w] for w in sorted(own)]) for _, own in sorted(by_scene.items())]
    refuse_split_scenes(
        (s.tiles[0].path, (s.grid.width, s.grid.height)) for s in scenes if not s.is_whole
    )
    borders = Borders([scene.grid for scene in scenes], [scene.mosaic for scene in scenes])
    for number, place in enumerate(borders.place_of):
        for other in (n for near in borders.near[place] for n in borders.scenes_in[near]):
            if other < number:
                scenes[number].give_way_to(scenes[other])
    return scenes
