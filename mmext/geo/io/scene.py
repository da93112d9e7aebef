"""What is known of a scene without reading its pixels."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import RasterioIOError
from rasterio.io import DatasetReader

from mmext.core.sizes import MIB

from .encoding import UNSTATED, Encoding, stated_encoding
from .grid import Grid, stored_grid, warped_grid
from .handles import RasterSource, with_raster
from .network import unchanged_from_now
from .orientation import Orientation
from .pieces import NO_PIECES, Pieces
from .scene_names import absolute, file_name, is_url, public_name
from .source_files import SourceFiles
from .view import View

_BLOCK_SIDE = 512
_STRIP_BYTES = 2 * MIB


@dataclass(frozen=True, eq=False)
class Scene:
    path: str = field(repr=False)  # It may have a token: show ``name`` instead.
    driver: str
    grid: Grid  # As tiles see it.
    native: Grid  # Before any warp.
    bands: tuple[int, ...]
    palette: np.ndarray | None  # The channels of each stored value.
    dtype: np.dtype
    block: tuple[int, int]  # Width, height.
    nodata: float | None  # The stored value of a pixel that holds nothing.
    masked: bool  # The file has a mask of its own, which is not an alpha band.
    sequential: bool  # Decoding a row means decoding all rows above it.
    overview: int | None = None
    resampling: str = 'nearest'
    blends_no_nodata: bool = False  # Resampling leaves nodata out of each pixel's mean.
    id: int = 0  # The same for the same view of any copy of the file, and below 2**62.
    version: int = 0  # Also changes when the file is rewritten.
    is_cog: bool = False
    # Each channel's nodata value if the file states one, and otherwise NaN.
    band_nodata: np.ndarray | None = None
    orientation: Orientation = field(default_factory=Orientation)
    parts: SourceFiles | None = None
    unchanged_since: int = 0
    layers: tuple['Scene', ...] = ()  # If each band has a file: those files, on this scene's grid.
    colours: tuple[str, ...] = ()  # How the file tags each of its bands, as 'red' or 'alpha'.
    unplaced: str = ''  # Why its georeference gives no grid, and the remedy.
    encoding: Encoding = UNSTATED  # The scale and offset of the values that a read returns.
    conversion: np.ndarray | None = None  # Converts the values of ``layers`` to ``encoding``.
    sample: bytes = b''  # A digest of some of the file's bytes, the same for every copy.
    pieces: Pieces = field(default=NO_PIECES, repr=False)  # Of a surface: see surface.py.
    view: View | None = None  # The options that have made ``grid`` of ``native``.

    @property
    def name(self) -> str:
        name = public_name(self.path)
        return f'the mosaic of {name} and {len(self.pieces) - 1} more' if self.pieces else name

    @property
    def source(self) -> RasterSource:
        """How to open the file for its pixels."""
        options: dict[str, str | int] = dict(driver=self.driver)
        if self.overview is not None:
            options['overview_level'] = self.overview
        elif self.driver == 'GTiff':  # Looking up its CRS again would be most of the opening.
            options['GEOREF_SOURCES'] = 'NONE'
        is_simple_tiff = self.driver == 'GTiff' and self.overview is None and not self.masked
        return RasterSource(
            self.path,
            self.version,
            tuple(options.items()),
            sidecars=not (self.is_cog or is_simple_tiff),
            # A VRT's parts may be remote, where GDAL gives a blank block if a look-up fails.
            eager=self.driver == 'VRT',
            unchanged_since=self.unchanged_since,
        )

    @property
    def warped(self) -> bool:
        return self.grid != self.native or any(layer.warped for layer in self.layers)

    @property
    def channels(self) -> int:
        return len(self.bands) if self.palette is None else self.palette.shape[1]

    @property
    def pixel_bytes(self) -> int:
        return self.channels * self.dtype.itemsize

    @property
    def decoded_bytes(self) -> int:
        return self.pieces.decoded_bytes or self.grid.width * self.grid.height * self.pixel_bytes

    def is_surely_valid(self, pixels: np.ndarray) -> bool:
        """A quick test of the first channel, which is enough for most tiles."""
        first = pixels[..., 0]
        if self.palette is not None or np.isnan(first).any():
            return False
        return self.nodata is None or not (first == np.array(self.nodata).astype(self.dtype)).any()

    def valid(self, pixels: np.ndarray) -> np.ndarray:
        """Which of the H x W x C ``pixels`` hold a value in at least one channel."""
        filled = ~np.isnan(pixels)
        if self.band_nodata is not None:
            filled &= pixels != self.band_nodata
        if self.nodata is not None:
            stored = np.array(self.nodata).astype(self.dtype)
            filled &= pixels != (stored if self.palette is None else self.palette[int(self.nodata)])
        return filled.any(axis=-1)


def fingerprint(*facts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(), 'big') >> 2


def describe(path: str, bands: Sequence[int] | None, view: View) -> Scene:
    """Describes these bands of one file, warped to the CRS and resolution of ``view``."""

    def inspect(raster: DatasetReader) -> Scene:
        scene = _as_stored(path, raster, bands)
        if view.crs is None and view.resolution is None:
            return scene
        return _warp(scene, raster.overviews(1), view)

    def inspect_cog(raster: DatasetReader) -> Scene | None:
        return replace(inspect(raster), is_cog=True) if _is_cog(raster) else None

    def opened(since: int) -> Scene:
        # Asking a server for each file that might lie beside a scene takes nine more requests.
        may_be_cog = is_url(path) and file_name(path).suffix.lower() in ('.tif', '.tiff', '')
        source = RasterSource(path, unchanged_since=since)
        scene = with_raster(source._replace(sidecars=False), inspect_cog) if may_be_cog else None
        return replace(scene or with_raster(source, inspect), unchanged_since=since)

    try:
        scene = unchanged_from_now(path, opened)
    except RasterioIOError as error:
        raise OSError(f'{public_name(path)} cannot be opened as a raster: {error}') from None
    assert scene.parts is not None
    warp = view.crs, view.resolution, view.resampling
    options = scene.bands, bands and tuple(bands), scene.native.transform, *warp
    # Each machine may keep its copy in another folder, and sign a URL with another token.
    sample = scene.parts.sample() if scene.parts.paths else b''
    known_by = (file_name(path).name, sample) if sample else scene.name
    return replace(
        scene,
        sample=sample,
        id=fingerprint(known_by, options),
        version=fingerprint(absolute(path), options, scene.parts.stamps),
    )


def _is_cog(raster: DatasetReader) -> bool:
    """A cloud-optimised GeoTIFF holds its own georeference, overviews and mask."""
    if raster.driver != 'GTiff' or raster.crs is None or raster.transform.is_identity:
        return False
    # COGs written before GDAL 3.1 do not state their layout.
    is_tiled = raster.block_shapes[0][1] < raster.width
    stated = raster.tags(ns='IMAGE_STRUCTURE').get('LAYOUT') == 'COG'
    return stated or (is_tiled and bool(raster.overviews(1)))


def _as_stored(path: str, raster: DatasetReader, bands: Sequence[int] | None) -> Scene:
    name = public_name(path)
    if raster.count == 0:
        choice = list(map(public_name, raster.subdatasets))
        raise ValueError(f'{name} has no bands of its own: name one of {choice}')
    parts = SourceFiles.of(raster)
    colours = list(raster.colorinterp)
    # bands=[1] asks for a palette's stored values.
    paletted = colours[0] == ColorInterp.palette and tuple(bands or ()) != (1,)
    if paletted:
        colours = [ColorInterp.red, ColorInterp.green, ColorInterp.blue]
    chosen = tuple(bands or _default_bands(colours))
    if max(chosen) > len(colours):
        raise ValueError(
            f'{name} has no band {max(chosen)}: choose bands={list(chosen)} from 1 to '
            f'{len(colours)}'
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
            f'{name} has bands of type {sorted(dtypes)}: choose bands of one integer or float type'
        )
    dtype = np.dtype(np.uint8 if paletted else min(dtypes))

    orientation = Orientation.of(raster)
    stored, unplaced = stored_grid(name, raster)
    grid = orientation.grid(stored)

    nodata = raster.nodatavals[chosen[0] - 1]
    if nodata is None and ColorInterp.alpha in colours:
        # The band may be near-infrared and not a mask. Pixels with 0 in all bands are empty anyway.
        nodata = 0
    flags = raster.mask_flag_enums[0]
    masked = MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags
    rows, cols = raster.block_shapes[chosen[0] - 1]
    return Scene(
        path=path,
        driver=raster.driver,
        grid=grid,
        native=grid,
        bands=chosen,
        palette=palette,
        dtype=dtype,
        block=orientation.size(*_block_size(stored, cols, rows, len(chosen) * dtype.itemsize)),
        nodata=None if nodata is None or math.isnan(nodata) else nodata,
        masked=masked,
        sequential=raster.driver in ('PNG', 'JPEG') or _is_one_strip(raster),
        band_nodata=None if paletted else _band_nodata(raster, chosen, dtype),
        orientation=orientation,
        parts=parts.with_sidecar('.msk') if masked else parts,
        colours=tuple(colour.name for colour in colours),
        unplaced=unplaced,
        encoding=UNSTATED if paletted else stated_encoding(raster, chosen),
    )


def _band_nodata(raster: DatasetReader, bands: Sequence[int], dtype: np.dtype) -> np.ndarray | None:
    values = np.array(raster.nodatavals, float)[np.subtract(bands, 1)]
    # In the pixels' own type: 0.1 as a float64 is not 0.1 as a float32.
    return None if np.isnan(values).all() else values.astype(np.result_type(dtype, np.float32))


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
    """A cache block is a whole number of the file's blocks, so none of those is decoded twice."""
    width = min(grid.width, cols * max(1, _BLOCK_SIDE // cols))
    height = min(_BLOCK_SIDE, max(32, _STRIP_BYTES // (width * pixel_bytes)))
    return width, min(grid.height, rows * max(1, height // rows))


def _warp(scene: Scene, overviews: list[int], view: View) -> Scene:
    crs, resolution = view.crs, view.resolution
    if scene.unplaced:
        raise ValueError(f'{scene.name} {scene.unplaced}')
    if scene.native.crs is None:
        raise ValueError(
            f'{scene.name} has no CRS, so it cannot be warped to crs={crs!r}, '
            f'resolution={resolution!r}: assign it one, or leave both options out'
        )
    try:
        grid, coarseness = warped_grid(scene.native, crs, resolution)
    except ValueError as error:
        raise ValueError(
            f'{scene.name} cannot be warped to crs={crs!r}, resolution={resolution!r}: {error}. '
            'Choose values that suit its place and its pixels, or leave both options out.'
        ) from None
    if grid is scene.native:
        return scene
    return on_grid(scene, grid, overviews, coarseness, view.resampling)


def on_grid(
    scene: Scene, grid: Grid, overviews: list[int], coarseness: float, resampling: str
) -> Scene:
    """``coarseness`` is how many of the file's pixels one pixel of ``grid`` spans."""
    usable = [level for level, factor in enumerate(overviews) if factor <= coarseness * 1.01]
    return replace(
        scene,
        grid=grid,
        block=(min(grid.width, _BLOCK_SIDE), min(grid.height, _BLOCK_SIDE)),
        nodata=scene.nodata or 0,
        sequential=False,
        overview=usable[-1] if usable else None,
        resampling=resampling,
        parts=scene.parts.with_sidecar('.ovr') if scene.parts and usable else scene.parts,
    )
