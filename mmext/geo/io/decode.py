"""Reads a window of a scene through GDAL, as H x W x C."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import product

import numpy as np
from rasterio import Affine
from rasterio.enums import Resampling
from rasterio.errors import RasterioIOError
from rasterio.io import DatasetReader
from rasterio.warp import reproject
from rasterio.windows import Window as GdalWindow

from .encoding import converted
from .grid import Window, lattice, transformer
from .handles import RasterSource, with_raster
from .network import HAS_CHANGED
from .scene import Scene
from .scene_names import is_url

try:
    import cv2
except ImportError:  # The raster extra must not bring a second build of it.
    cv2 = None

_NO_CRS = 'LOCAL_CS["none",UNIT["metre",1]]'  # rasterio warps nothing without a CRS.
_PATCH = 64
_MOST_SOFT = 0.15  # The share of an alpha mask's visible pixels that may be partly transparent.


class _NoBlockOffset(Exception):
    """A remote TIFF's block has no offset: it is blank, or the request for the offset failed.

    GDAL silently gives blank pixels for both. It does report a failure while it opens a file.
    """


class UnreadableScene(OSError):
    scene_name = ''  # On a surface, it need not be the file that the tile is named after.


def decode(scene: Scene, window: Window, max_open: int) -> np.ndarray:
    if scene.layers:
        layers = [decode(layer, window, max_open) for layer in scene.layers]
        if scene.conversion is None:
            return np.concatenate(layers, axis=2, dtype=scene.dtype)
        return _converted(np.concatenate(layers, axis=2), scene, scene.conversion)
    read = _read_warped if scene.warped else _read
    is_remote_tiff = scene.driver == 'GTiff' and is_url(scene.path) and not scene.sequential
    source = scene.source._replace(lane=_lane(scene, window)) if is_remote_tiff else scene.source

    def read_if_located(raster: DatasetReader) -> np.ndarray | None:
        with suppress(_NoBlockOffset):
            return read(raster, scene, window, is_remote_tiff)
        return None

    with _naming_faults(scene, window):
        if (pixels := with_raster(source, read_if_located, max_open)) is not None:
            return pixels
        eager = source._replace(eager=True)
        return with_raster(eager, lambda raster: read(raster, scene, window, False), max_open)


def _converted(pixels: np.ndarray, scene: Scene, coefficients: np.ndarray) -> np.ndarray:
    """Nodata pixels keep their value, and no valid pixel is converted to the nodata value."""
    nodata = np.nan if scene.band_nodata is None else scene.band_nodata
    values = converted(pixels, coefficients, scene.dtype)
    if scene.dtype.kind != 'f':
        values = np.where(values == nodata, np.where(values > 0, values - 1, values + 1), values)
    is_blank = (pixels == nodata) | ~scene.valid(pixels)[..., None]
    return np.where(is_blank, pixels.astype(scene.dtype), values)


@contextmanager
def _naming_faults(scene: Scene, window: Window) -> Iterator[None]:
    """Explains a failed read. Files are checked afterwards, to catch a change during the read."""
    fault = ''
    try:
        yield
    except RasterioIOError as error:
        fault = str(error)
    changed = scene.name if HAS_CHANGED.search(fault) else None
    if scene.parts and not changed:
        (col, row, width, height), grid = window, scene.grid
        left, right = col / grid.width, (col + width) / grid.width
        area = left, row / grid.height, right, (row + height) / grid.height
        changed = scene.parts.changed() if scene.warped else scene.parts.changed(area)
    if changed:
        fault = (
            f'{changed} has been replaced, changed or removed since the dataset was built, so a '
            'tile could mix old and new pixels: start the job again, with --resume'
        )
    elif fault:
        fault = (
            f'the file is truncated, corrupt or out of reach: {fault}. Copy it again or, if it '
            'looks right in other programs, convert it with gdal_translate.'
        )
    if fault:
        failure = UnreadableScene(
            f'{scene.name}: cannot read the window (col, row, width, height) = {window}; {fault}'
        )
        failure.scene_name = scene.name
        raise failure


def _lane(scene: Scene, window: Window) -> int:
    """Neighbouring blocks of a remote file alternate between two handles.

    With one handle, GDAL would also download the following blocks, which other threads fetch.
    """
    (width, height), (col, row, *_) = scene.block, window
    return (row // height * -(-scene.grid.width // width) + col // width) % 2


def unmasked(scene: Scene, window: Window, max_open: int) -> np.ndarray | None:
    """Which pixels of the window the file's mask or true alpha band shows. None without either."""
    if scene.layers:
        masks = [unmasked(layer, window, max_open) for layer in scene.layers]
        known = [mask for mask in masks if mask is not None]
        return np.logical_or.reduce(known) if known else None
    if not (scene.masked or has_alpha_mask(scene)):
        return None

    def read_stored(raster: DatasetReader, window: Window) -> np.ndarray:
        area = GdalWindow(*scene.orientation.stored_window(window, raster.width, raster.height))
        if scene.masked:
            return scene.orientation.upright(raster.read_masks(1, window=area)[..., None])
        shown = raster.read(scene.colours.index('alpha') + 1, window=area) > 0
        return scene.orientation.upright(shown.view(np.uint8)[..., None])

    def read(raster: DatasetReader) -> np.ndarray:
        if not scene.warped:
            return read_stored(raster, window)
        hidden = np.zeros((window[3], window[2], 1), np.uint8)
        return _warp_into(hidden, raster, scene, window, partial(read_stored, raster), 'nearest')

    with _naming_faults(scene, window):
        return with_raster(_for_masks(scene), read, max_open)[..., 0] > 0


def _for_masks(scene: Scene) -> RasterSource:
    return scene.source._replace(eager=True) if is_url(scene.path) else scene.source


def has_alpha_mask(scene: Scene) -> bool:
    """Near-infrared is often tagged as alpha, so a sample of the band decides."""
    if 'alpha' not in scene.colours:
        return False
    with _naming_faults(scene, (0, 0, scene.grid.width, scene.grid.height)):
        return _is_two_valued(_for_masks(scene), scene.colours.index('alpha') + 1)


@lru_cache(maxsize=4096)
def _is_two_valued(source: RasterSource, band: int) -> bool:
    def sample(raster: DatasetReader) -> np.ndarray:
        width, height = min(raster.width, _PATCH), min(raster.height, _PATCH)
        places = product((0.2, 0.5, 0.8), repeat=2)
        starts = (
            (int(x * (raster.width - width)), int(y * (raster.height - height))) for y, x in places
        )
        return np.array([raster.read(band, window=GdalWindow(*at, width, height)) for at in starts])

    values = with_raster(source, sample)
    shown = values[values > 0]
    is_soft = shown < shown.max(initial=0)
    return not len(shown) or bool(is_soft.mean() <= _MOST_SOFT)


def _look_up_blocks(raster: DatasetReader, bands: tuple[int, ...], window: Window) -> None:
    (col, row, width, height), (rows, cols) = window, raster.block_shapes[0]
    down = range(row // rows, (row + height - 1) // rows + 1)
    across = range(col // cols, (col + width - 1) // cols + 1)
    for band, y, x in product(bands, down, across):
        if raster.get_tag_item(f'BLOCK_OFFSET_{x}_{y}', 'TIFF', bidx=band) in (None, '0'):
            raise _NoBlockOffset


def _read(raster: DatasetReader, scene: Scene, window: Window, look_up: bool) -> np.ndarray:
    window = scene.orientation.stored_window(window, raster.width, raster.height)
    if look_up:
        _look_up_blocks(raster, scene.bands, window)
    planes = raster.read(scene.bands, window=GdalWindow(*window))
    pixels = _interleave(planes) if scene.palette is None else scene.palette[planes[0]]
    return scene.orientation.upright(pixels)


def _interleave(planes: np.ndarray) -> np.ndarray:
    if not 2 <= len(planes) <= 4:
        return np.ascontiguousarray(planes.transpose(1, 2, 0))
    if cv2 is None:
        return np.stack(list(planes), axis=2)
    # OpenCV does it some ten times faster than numpy or GDAL, but lacks some types of each size.
    same_size = {1: np.uint8, 2: np.uint16, 4: np.int32, 8: np.float64}[planes.itemsize]
    return cv2.merge(list(planes.view(same_size))).view(planes.dtype)


def _read_warped(raster: DatasetReader, scene: Scene, window: Window, look_up: bool) -> np.ndarray:
    fill = (scene.nodata or 0) if scene.palette is None else scene.palette[int(scene.nodata or 0)]
    pixels = np.full((window[3], window[2], scene.channels), fill, scene.dtype)
    read = partial(_read, raster, scene, look_up=look_up)
    nodata = scene.nodata if scene.blends_no_nodata and scene.band_nodata is not None else None
    return _warp_into(pixels, raster, scene, window, read, scene.resampling, nodata)


def _warp_into(
    pixels: np.ndarray,
    raster: DatasetReader,
    scene: Scene,
    window: Window,
    read: Callable[[Window], np.ndarray],
    resampling: str,
    nodata: float | None = None,
) -> np.ndarray:
    """Warps arrays, not the file: GDAL's warper would apply the file's nodata value and alpha."""
    col, row, width, height = window
    grid, native = scene.grid, scene.native
    target = grid.transform * Affine.translation(col, row)
    size = np.array(scene.orientation.size(raster.width, raster.height))
    source = native.transform * Affine.scale(*np.divide((native.width, native.height), size))
    x, y = lattice(*target * (0, 0), *target * (width, height)).reshape(2, -1)
    if convert := grid.crs and transformer(grid.crs, str(native.crs)):
        x, y = convert.transform(x, y)
    if np.isfinite(x + y).all():
        corners = np.column_stack(~source * (x + native.nearest_turn(x), y))
    else:  # Partly beyond where the file's CRS is defined.
        corners = np.array([(0, 0), size])
    reach = 4 * max(1, np.ptp(corners, axis=0).max() / max(width, height))  # Of a wide kernel.
    low = np.clip(corners.min(axis=0) - reach, 0, size).astype(int).tolist()
    high = np.clip(corners.max(axis=0) + reach, 0, size).astype(int).tolist()

    if high[0] > low[0] and high[1] > low[1]:
        area = low[0], low[1], high[0] - low[0], high[1] - low[1]
        stored = read(area)
        planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))
        reproject(
            np.ascontiguousarray(stored.transpose(2, 0, 1)),
            planes,
            src_transform=source * Affine.translation(*low),
            src_crs=native.crs or _NO_CRS,
            dst_transform=target,
            dst_crs=grid.crs or _NO_CRS,
            resampling=Resampling[resampling],
            src_nodata=nodata,
            init_dest_nodata=False,
        )
        pixels[...] = planes.transpose(1, 2, 0)
    return pixels
