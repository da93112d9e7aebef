"""A surface is a scene that is made of several files, its pieces, on one grid."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely
from rasterio import Affine

from .geometry import apply_affine, between_grids, polygonal, whole
from .grid import Grid, Window
from .pieces import MosaicPiece, Pieces
from .scene import Scene, fingerprint
from .scene_names import is_url
from .source_files import SourceFiles

# In pixels. Without it, rounding could give a pixel whose centre is on a seam to neither piece.
_NUDGE = Affine.translation(-1e-4, -1e-4)
_STEPS = 8  # A piece's side is cut into this many segments before it is reprojected.
_HAIRLINE = 0.5  # In pixels.


class Surface(NamedTuple):
    """A scene, and the files that it was made of. A lone scene has one."""

    scene: Scene
    members: list[int]  # Each piece's number among the files.
    shifts: list[Affine]  # From each of those files' pixels to the scene's.

    @classmethod
    def of(cls, scene: Scene, members: list[int], files: Sequence[Scene]) -> 'Surface':
        shifts = []
        for (piece, col, row), file in zip(scene.pieces, (files[n] for n in members), strict=True):
            shifts.append(Affine.translation(col, row))
            if piece is not file:
                shifts[-1] *= ~piece.grid.transform * file.grid.transform
        return cls(scene, members, shifts)

    @classmethod
    def lone(cls, files: Sequence[Scene]) -> list['Surface']:
        return [cls(file, [number], [Affine.identity()]) for number, file in enumerate(files)]

    def united(self, areas: Sequence[shapely.Geometry]) -> shapely.Geometry:
        """``areas`` has an area for each of all files, in that file's pixels."""
        if len(self.members) == 1:
            return areas[self.members[0]]
        pairs = zip(self.members, self.shifts, strict=True)
        parts = np.array([apply_affine(areas[number], shift) for number, shift in pairs])
        if not self.scene.pieces.scenes[0].warped:
            return shapely.union_all(parts).simplify(0)
        # Warped files meet only to within rounding.
        grown = shapely.union_all(shapely.buffer(parts, _HAIRLINE / 2, join_style='mitre'))
        return polygonal(grown.buffer(-_HAIRLINE / 2, join_style='mitre'))


def pieces_of(scene: Scene) -> Pieces:
    """A lone scene is its own piece."""
    return scene.pieces or Pieces.of([MosaicPiece(scene, 0, 0)])


def file_showing(scene: Scene, window: Window) -> Scene:
    """The file that has most of a window. A pixel is the window ``(col, row, 1, 1)``."""
    return scene.pieces.scenes[scene.pieces.showing(window)] if scene.pieces else scene


def is_remote(scene: Scene) -> bool:
    return any(is_url(file.path) for file in scene.pieces.scenes or [scene])


def surface_of(pieces: Sequence[MosaicPiece], grid: Grid, native: Grid) -> Scene:
    """The pieces have the same channels, type and encoding."""
    scenes = [piece.scene for piece in pieces]
    first, files = scenes[0], [scene.parts for scene in scenes if scene.parts]
    same_nodata = len({(scene.nodata, repr(scene.band_nodata)) for scene in scenes}) == 1
    # A file that is decoded from the top is cached whole.
    blocks = [(s.grid.width, s.grid.height) if s.sequential else s.block for s in scenes]
    paths = [path for file in files for path in file.paths]
    stamps = [stamp for file in files for stamp in file.stamps]
    return replace(
        first,
        pieces=Pieces.of(pieces),
        grid=grid,
        native=native,
        block=tuple(np.max(blocks, axis=0).tolist()),
        nodata=first.nodata if same_nodata else None,
        band_nodata=first.band_nodata if same_nodata else None,
        sequential=False,
        layers=(),
        conversion=None,
        sample=b'',
        parts=SourceFiles(paths, stamps, np.tile([0, 0, 1, 1], (len(paths), 1))),
        id=fingerprint([(scene.id, col, row) for scene, col, row in pieces]),
        version=fingerprint([(scene.version, col, row) for scene, col, row in pieces]),
    )


def regridded(surface: Scene, grid: Grid, shown: Callable[[Scene, Grid], Scene]) -> Scene:
    """The surface on another grid. ``shown`` puts a piece on its part of that grid."""
    pieces, home = [], surface.grid
    for scene, col, row in surface.pieces:
        if home == surface.native:  # Close the hairlines between inexact pieces.
            exact = home.transform * Affine.translation(col, row) * _NUDGE
            scene = _shifted(scene, exact * ~scene.native.transform)
        left, top, right, bottom = _frame(scene.native, grid)
        origin = grid.transform * Affine.translation(left, top)
        part = Grid(right - left, bottom - top, origin, grid.crs)
        pieces.append(MosaicPiece(shown(scene, part), left, top))
    return surface_of(pieces, grid, surface.native)


def _shifted(scene: Scene, shift: Affine) -> Scene:
    native = replace(scene.native, transform=shift * scene.native.transform)
    layers = tuple(_shifted(layer, shift) for layer in scene.layers)
    version = fingerprint(scene.version, shift[:6])
    return replace(scene, native=native, layers=layers, version=version)


def _frame(source: Grid, grid: Grid) -> list[int]:
    """The bounds of the pixels of ``grid`` whose centres lie in ``source``. At least one pixel."""
    edge = shapely.segmentize(whole(source), max(source.width, source.height) / _STEPS)
    if source.crs == grid.crs:  # Unrounded, or the nudge would be lost.
        corners = np.transpose(~grid.transform * source.transform * shapely.get_coordinates(edge).T)
    else:
        corners = shapely.get_coordinates(between_grids(np.array([edge]), source, grid))
    size = np.array([grid.width, grid.height])
    low = np.ceil(corners.min(axis=0) - 0.5).clip(0, size - 1)
    high = np.ceil(corners.max(axis=0) - 0.5).clip(low + 1, size)
    return np.r_[low, high].astype(int).tolist()
