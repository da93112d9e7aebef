"""Describes a scene as a dataset sees it. A scene may have a separate file for each band."""

from dataclasses import replace

import numpy as np
import shapely

from mmext.core.options import option

from .encoding import UNSTATED, Encoding, conversion, encoding_of, keeps_type
from .geometry import moved, pixel_metres, pixel_sides, whole
from .grid import Grid, warped_grid
from .resample import rescaled, with_size
from .scene import Scene, describe, fingerprint
from .scene_names import BAND, public_name
from .source_files import SourceFiles
from .surface import regridded
from .view import View, band_file

_LEAST_OVERLAP = 0.9  # Of the finest band's area. Coarse pixels may end a little short of it.
_SAME_SIZE = 0.03  # Resampling a scene that is this close to the gsd would only blur it.
_MOST_ENLARGING = 64


def describe_scene(path: str, view: View) -> Scene:
    scene = _describe_bands(path, view)
    scene = _at_gsd(scene, view.gsd) if view.gsd else scene
    scene = _encoded(scene, view.scale_offset) if view.scale_offset else scene
    return replace(scene, view=view)


def in_view(surface: Scene, view: View) -> Scene:
    """Gives a surface the grid that it would have as one file. Its pieces have this view."""
    grid = surface.grid
    if view.crs or view.resolution:
        grid = warped_grid(grid, view.crs, view.resolution)[0]
    if view.gsd and not np.allclose(factors := pixel_sides(grid) / view.gsd, 1, 0, _SAME_SIZE):
        grid = _scaled(grid, factors)
    return regridded(surface, grid, _on_part)


def _on_part(scene: Scene, grid: Grid) -> Scene:
    return replace(
        scene,
        grid=grid,
        layers=tuple(_on_part(layer, grid) for layer in scene.layers),
        version=fingerprint(scene.version, grid),
    )


def _scaled(grid: Grid, factors: np.ndarray) -> Grid:
    size = np.round(factors * (grid.width, grid.height)).clip(1)
    return with_size(grid, *size.astype(int).tolist())


def _at_gsd(scene: Scene, gsd: float) -> Scene:
    if scene.grid.crs is None:
        problem = scene.unplaced or f'has no CRS: assign it one, or leave {option("gsd")} out'
        raise ValueError(f'gsd={gsd:g} is in metres, but {scene.name} {problem}')
    factors = pixel_sides(scene.grid) / gsd
    if np.allclose(factors, 1, 0, _SAME_SIZE):
        return scene
    grid = _scaled(scene.grid, factors)
    if min(grid.width, grid.height) < 2 or factors.max() > _MOST_ENLARGING:
        raise ValueError(
            f'{scene.name} has pixels of {pixel_metres(scene.grid):g} m, which is too far from '
            f'gsd={gsd:g}: check its georeference, or leave it out'
        )
    return rescaled(scene, grid)


def _encoded(scene: Scene, target: Encoding) -> Scene:
    """A file that states no scale or offset is assumed to use ``target``."""
    if len(target) not in (1, scene.channels):
        raise ValueError(
            f'scale_offset has {len(target)} pairs, but {scene.name} gives {scene.channels} '
            'channels: give one pair, or one for each'
        )
    is_unstated = np.equal(scene.encoding, UNSTATED).all(axis=1, keepdims=True)
    source = encoding_of(np.where(is_unstated, target, scene.encoding))
    if source == target:
        return replace(scene, encoding=target)
    coefficients = conversion(source, target)
    return replace(
        scene,
        layers=scene.layers or (scene,),
        encoding=target,
        conversion=coefficients,
        dtype=scene.dtype if keeps_type(scene.dtype, coefficients) else np.dtype(np.float32),
        id=fingerprint(scene.id, source, target),
        version=fingerprint(scene.version, source, target),
    )


def _describe_bands(path: str, view: View) -> Scene:
    bands = view.bands
    if BAND not in path:
        numbers = [band for band in bands or () if isinstance(band, int)]
        if len(numbers) < len(bands or ()):
            raise ValueError(
                f'bands={bands} has names, but {public_name(path)} is one file: put {BAND} where '
                "the name stands in the scenes' paths, or give the numbers of the file's bands"
            )
        return describe(path, numbers or None, view)
    if not bands:
        raise ValueError(f"{public_name(path)} needs the bands' names, as in bands=('B02', 'B03')")

    layers = []
    for file in (band_file(path, band) for band in bands):
        layer = describe(file, None, view)
        # A palette, as in a land cover map, is only for display: read the stored values.
        layers.append(layer if layer.palette is None else describe(file, [1], view))
    return _stacked(path, layers, view.resampling)


def _stacked(path: str, layers: list[Scene], resampling: str) -> Scene:
    finest = min(layers, key=lambda layer: (pixel_metres(layer.native), -layer.native.width))
    for layer in layers:
        _check_same_place(layer, finest)
    nodata = np.hstack(
        [np.full(s.channels, np.nan) if s.band_nodata is None else s.band_nodata for s in layers]
    )
    encodings = [np.broadcast_to(layer.encoding, (layer.channels, 2)) for layer in layers]
    parts = [layer.parts for layer in layers if layer.parts]
    channels = sum(layer.channels for layer in layers)
    on_finest = (
        layer
        if layer.grid == finest.grid
        else replace(layer, grid=finest.grid, nodata=layer.nodata or 0, resampling=resampling)
        for layer in layers
    )
    return replace(
        finest,
        path=path,
        layers=tuple(on_finest),
        colours=(),
        encoding=encoding_of(np.vstack(encodings)),
        bands=tuple(range(1, channels + 1)),
        dtype=np.result_type(*(layer.dtype for layer in layers)),
        nodata=layers[0].nodata,
        band_nodata=None if np.isnan(nodata).all() else nodata,
        parts=SourceFiles(
            [file for part in parts for file in part.paths],
            [stamp for part in parts for stamp in part.stamps],
            np.vstack([part.areas for part in parts]),
        ),
        id=fingerprint(*(layer.id for layer in layers)),
        version=fingerprint(*(layer.version for layer in layers)),
    )


def _check_same_place(layer: Scene, finest: Scene) -> None:
    source, target = layer.native, finest.native
    if source == target:
        return
    if source.crs is None or target.crs is None:
        problem = 'differ in their pixels, and one has no CRS by which to align them'
    elif shapely.area(moved(whole(source), source, target)) < _LEAST_OVERLAP * whole(target).area:
        problem = 'do not show the same ground'
    else:
        return
    raise ValueError(
        f'{layer.name} and {finest.name} are bands of one scene, but {problem}: check their '
        'georeference, and the pattern of scenes'
    )
