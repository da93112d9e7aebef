"""What is known of a scene without reading its pixels."""

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from rasterio import Affine
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import RasterioIOError
from rasterio.io import DatasetReader
from rasterio.transform import from_gcps
from rasterio.warp import calculate_default_transform

from mmext.core.sizes import MIB

from .handles import Source, with_raster
from .paths import file_name, is_url

Window = tuple[int, int, int, int]  # Column, row, width, height.

_BLOCK_SIDE = 512
_STRIP_BYTES = 2 * MIB


@dataclass(frozen=True)
class Grid:
    """Pixels and where they lie."""

    width: int
    height: int
    transform: Affine
    crs: str | None


@dataclass(frozen=True, eq=False)
class Scene:
    path: str
    driver: str
    grid: Grid  # As tiles see it.
    native: Grid  # As the file stores it.
    bands: tuple[int, ...]
    palette: np.ndarray | None  # The channels of each stored value.
    dtype: np.dtype
    block: tuple[int, int]  # Width, height.
    nodata: float | None  # The stored value of a pixel that holds nothing.
    masked: bool  # The file has a mask of its own, which is not an alpha band.
    sequential: bool  # Decoding a row means decoding all rows above it.
    overview: int | None = None
    resampling: str = 'nearest'
    id: int = 0  # The same for the same view of the same path, and below 2**62.
    version: int = 0  # Also changes when the file is rewritten.
    is_cog: bool = False

    @property
    def source(self) -> Source:
        """How to open the file for its pixels."""
        options: dict[str, str | int] = dict(driver=self.driver)
        if self.overview is not None:
            options['overview_level'] = self.overview
        elif self.driver == 'GTiff':  # Looking up its CRS again would be most of the opening.
            options['GEOREF_SOURCES'] = 'NONE'
        whole = self.is_cog or (
            self.driver == 'GTiff' and self.overview is None and not self.masked
        )
        # A VRT's parts may be remote, where GDAL takes a block that it cannot look up for a blank one.
        eager = self.driver == 'VRT'
        return Source(self.path, self.version, tuple(options.items()), not whole, eager)

    @property
    def warped(self) -> bool:
        return self.grid != self.native

    @property
    def channels(self) -> int:
        return len(self.bands) if self.palette is None else self.palette.shape[1]

    @property
    def pixel_bytes(self) -> int:
        return self.channels * self.dtype.itemsize

    @property
    def decoded_bytes(self) -> int:
        return self.grid.width * self.grid.height * self.pixel_bytes

    def valid(self, pixels: np.ndarray) -> np.ndarray:
        """Which of the H x W x C ``pixels`` hold a value in at least one channel."""
        filled = ~np.isnan(pixels)
        if self.nodata is not None:
            stored = np.array(self.nodata).astype(self.dtype)
            filled &= pixels != (stored if self.palette is None else self.palette[int(self.nodata)])
        return filled.any(axis=-1)


def fingerprint(*facts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(), 'big') >> 2


def describe(
    path: str,
    bands: Sequence[int] | None = None,
    crs: str | None = None,
    resolution: float | None = None,
    resampling: str = 'nearest',
) -> Scene:
    def inspect(raster: DatasetReader) -> Scene:
        scene = _as_stored(path, raster, bands)
        if crs is None and resolution is None:
            return scene
        return _warp(scene, raster.overviews(1), crs, resolution, resampling)

    def inspect_cog(raster: DatasetReader) -> Scene | None:
        return replace(inspect(raster), is_cog=True) if _is_cog(raster) else None

    try:
        # Asking a server for each file that might lie beside a scene takes nine more requests.
        may_be_cog = is_url(path) and file_name(path).suffix.lower() in ('.tif', '.tiff', '')
        scene = with_raster(Source(path, sidecars=False), inspect_cog) if may_be_cog else None
        scene = scene or with_raster(Source(path), inspect)
    except RasterioIOError as error:
        raise OSError(f'{path} cannot be opened as a raster: {error}') from error
    view = (scene.bands, bands and tuple(bands), scene.grid, scene.resampling)
    stat = None if is_url(path) else os.stat(path)
    stamp = stat and (stat.st_ino, stat.st_size, stat.st_mtime_ns)
    where = path if is_url(path) else os.path.abspath(path)
    return replace(scene, id=fingerprint(where, view), version=fingerprint(where, view, stamp))


def _is_cog(raster: DatasetReader) -> bool:
    """A cloud-optimised GeoTIFF holds its own georeference, overviews and mask."""
    if raster.driver != 'GTiff' or raster.crs is None or raster.transform.is_identity:
        return False
    # Those from before GDAL 3.1 do not state their layout.
    is_tiled = raster.block_shapes[0][1] < raster.width
    stated = raster.tags(ns='IMAGE_STRUCTURE').get('LAYOUT') == 'COG'
    return stated or (is_tiled and bool(raster.overviews(1)))


def _as_stored(path: str, raster: DatasetReader, bands: Sequence[int] | None) -> Scene:
    if raster.count == 0:
        raise ValueError(f'{path} has no bands of its own: name one of {raster.subdatasets}')
    colours = list(raster.colorinterp)
    # bands=[1] asks for a palette's stored values.
    paletted = colours[0] == ColorInterp.palette and tuple(bands or ()) != (1,)
    if paletted:
        colours = [ColorInterp.red, ColorInterp.green, ColorInterp.blue]
    chosen = tuple(bands or _default_bands(colours))
    if max(chosen) > len(colours):
        raise ValueError(
            f'{path} has no band {max(chosen)}: choose bands={list(chosen)} from 1 to {len(colours)}'
        )
    palette = None
    if paletted:
        palette = np.zeros((np.iinfo(raster.dtypes[0]).max + 1, len(chosen)), np.uint8)
        for value, rgba in raster.colormap(1).items():
            palette[value] = [rgba[band - 1] for band in chosen]
        chosen = (1,)
    dtypes = {raster.dtypes[band - 1] for band in chosen}
    if len(dtypes) > 1 or 'complex' in min(dtypes):
        raise ValueError(
            f'{path} has bands of type {sorted(dtypes)}: choose bands of one integer or float type'
        )
    dtype = np.dtype(np.uint8 if paletted else min(dtypes))

    transform, crs = raster.transform, raster.crs
    if transform.is_identity and len(raster.gcps[0]) >= 3:
        transform, crs = from_gcps(raster.gcps[0]), raster.gcps[1]
    grid = Grid(raster.width, raster.height, transform, crs.to_wkt() if crs else None)

    nodata = raster.nodatavals[chosen[0] - 1]
    if nodata is None and ColorInterp.alpha in colours:
        # A near-infrared band is often tagged as alpha, so the band is not used as a mask. Only
        # pixels that are 0 in every band count as empty.
        nodata = 0
    flags = raster.mask_flag_enums[0]
    rows, cols = raster.block_shapes[chosen[0] - 1]
    return Scene(
        path=path,
        driver=raster.driver,
        grid=grid,
        native=grid,
        bands=chosen,
        palette=palette,
        dtype=dtype,
        block=_block_size(grid, cols, rows, len(chosen) * dtype.itemsize),
        nodata=None if nodata is None or math.isnan(nodata) else nodata,
        masked=MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags,
        sequential=raster.driver in ('PNG', 'JPEG') or _is_one_strip(raster),
    )


def _is_one_strip(raster: DatasetReader) -> bool:
    """GDAL presents a TIFF that is one large strip as strips of one row."""
    rows = raster.block_shapes[0][0]
    if raster.driver != 'GTiff' or rows != 1 or raster.compression is None:
        return False
    return raster.get_tag_item('BLOCK_OFFSET_0_1', 'TIFF', bidx=1) is None


def _default_bands(colours: list[ColorInterp]) -> list[int]:
    bgr = (ColorInterp.blue, ColorInterp.green, ColorInterp.red)
    if all(colour in colours for colour in bgr):
        return [colours.index(colour) + 1 for colour in bgr]
    return list(range(1, len(colours) + 1))


def _block_size(grid: Grid, cols: int, rows: int, pixel_bytes: int) -> tuple[int, int]:
    """A whole number of the file's own blocks, so that none is decoded for two of ours."""
    width = min(grid.width, cols * max(1, _BLOCK_SIDE // cols))
    height = min(_BLOCK_SIDE, max(32, _STRIP_BYTES // (width * pixel_bytes)))
    return width, min(grid.height, rows * max(1, height // rows))


def _warp(
    scene: Scene, overviews: list[int], crs: str | None, resolution: float | None, resampling: str
) -> Scene:
    native = scene.native
    if native.crs is None:
        raise ValueError(
            f'{scene.path} has no CRS, so it cannot be warped to crs={crs!r}, '
            f'resolution={resolution!r}: assign it one, or leave both options out'
        )
    source = CRS.from_wkt(native.crs)
    target = CRS.from_user_input(crs or source)
    own_size = (native.transform.a, -native.transform.e)
    if target == source and (resolution is None or np.allclose(own_size, resolution, 1e-9, 0)):
        return scene

    corners = [(0, 0), (native.width, 0), (0, native.height), (native.width, native.height)]
    xs, ys = zip(*(native.transform * corner for corner in corners), strict=True)
    bounds = (min(xs), min(ys), max(xs), max(ys))
    if target == source:
        left, top, extent = bounds[0], bounds[3], (bounds[2] - bounds[0], bounds[3] - bounds[1])
        natural = math.sqrt(abs(native.transform.determinant))
    else:
        fit, cols, rows = calculate_default_transform(
            source, target, native.width, native.height, *bounds
        )
        left, top, extent, natural = fit.c, fit.f, (cols * fit.a, rows * -fit.e), fit.a
    size = resolution or natural
    width, height = (math.ceil(round(side / size, 6)) for side in extent)
    if max(width, height) < 2:
        raise ValueError(
            f'resolution={resolution} leaves one pixel of {scene.path}, whose own pixels measure '
            f'{natural:.3g}: give it in the unit of the CRS, {target.units_factor[0]}'
        )
    usable = [level for level, factor in enumerate(overviews) if factor <= size / natural * 1.01]
    return replace(
        scene,
        grid=Grid(width, height, Affine(size, 0, left, 0, -size, top), target.to_wkt()),
        block=(min(width, _BLOCK_SIDE), min(height, _BLOCK_SIDE)),
        nodata=scene.nodata or 0,
        sequential=False,
        overview=usable[-1] if usable else None,
        resampling=resampling,
    )
