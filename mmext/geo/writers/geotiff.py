"""A map of classes as a cloud-optimised GeoTIFF, with its colours and names."""

import errno
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
from rasterio import Affine
from rasterio.enums import Resampling
from rasterio.errors import NotGeoreferencedWarning, RasterioIOError
from rasterio.io import DatasetWriter
from rasterio.windows import Window as GdalWindow

from mmext.core.atomic_write import put_in_place
from mmext.core.sizes import MIB
from mmext.geo.io.gdal_errors import catching_gdal_errors
from mmext.geo.io.geometry import AS_A_GIS_SHOWS
from mmext.geo.io.grid import Grid, Window
from mmext.geo.stitching.blending import NO_CLASS
from mmext.geo.stitching.tile_votes import Block

SUFFIXES = ('.tif', '.tiff')
_BLOCK = 512
_TYPES = ('uint8', 'uint16', 'int16', 'int32', 'uint32')
_HAVE_COLOURS = _TYPES[:2]  # TIFF has no colour table for the others.
_NAMES = '.aux.xml'  # GDAL keeps a TIFF's category names only in this file beside it.
_SIDECARS = (_NAMES, '.ovr', '.msk', '.vat.dbf')
_SETTINGS = dict(GDAL_CACHEMAX=16 * MIB, GDAL_NUM_THREADS='1')
_NOT_XML = re.compile('[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]')
# An attribute table's columns, each with GDAL's numbers for its type and its use.
_COLUMNS = dict(Value=(0, 5), Class=(2, 2), Red=(0, 6), Green=(0, 7), Blue=(0, 8))


class MapKey(NamedTuple):
    """Each class's name, its value in the map, and its colour as R, G and B."""

    names: Sequence[str]
    values: Sequence[int]
    colours: Sequence[Sequence[int]]

    def lookup(self) -> np.ndarray:
        """The value for each class number, in the smallest type. ``NO_CLASS`` gives nodata."""
        for limits in map(np.iinfo, _TYPES):
            if limits.min <= min(self.values) and max(self.values) <= limits.max:
                spare = set(range(limits.max - NO_CLASS, limits.max + 1)) - set(self.values)
                table = np.full(NO_CLASS + 1, max(spare), limits.dtype)
                table[: len(self.values)] = self.values
                return table
        raise ValueError(
            f'the values of the classes, {min(self.values)} to {max(self.values)}, do not fit in '
            "32 bits: give others in the test dataset's metainfo"
        )


def write_layer(path: Path, grid: Grid, blocks: Iterable[Block]) -> None:
    """Class numbers as a plain TIFF, for which ``grid`` gives only the size."""
    with _writing(path):
        with _draft(path, grid, 'uint8', NO_CLASS) as draft:
            written = _write_blocks(draft, blocks)
        _read_back(path, *written)


def write_cog(path: Path, grid: Grid, blocks: Iterable[Block], key: MapKey) -> None:
    """Pixels that no block has are nodata. ``place_cog`` gives the file its final name."""
    lookup, plain = key.lookup(), path.with_suffix('.plain.tif')
    has_colours = lookup.dtype.name in _HAVE_COLOURS
    key = key._replace(names=[_NOT_XML.sub('\ufffd', name) for name in key.names])
    with _writing(path):
        with _draft(plain, grid, lookup.dtype.name, lookup[NO_CLASS], **_place(grid)) as draft:
            draft.set_band_description(1, 'class')
            names = zip(key.values, key.names, strict=True)
            draft.update_tags(1, **{f'CLASS_{value}': name for value, name in names})
            written = _write_blocks(draft, ((at, lookup[classes]) for at, classes in blocks))
        with rasterio.open(plain, 'r+') as draft:  # On a full disk, the first handle could crash.
            # Once there is a colour table, GDAL makes them from rows as wide as the map.
            halvings = ((max(grid.width, grid.height) - 1) // _BLOCK).bit_length()
            draft.build_overviews([2 << level for level in range(halvings)], Resampling.mode)
            if has_colours:
                draft.write_colormap(1, dict(zip(key.values, map(tuple, key.colours), strict=True)))
        rasterio.shutil.copy(plain, path, 'COG', COMPRESS='DEFLATE', BIGTIFF='IF_SAFER')
        _read_back(path, *written)
    plain.unlink()
    _write_names(Path(f'{path}{_NAMES}'), key, has_colours)


def place_cog(draft: Path, path: Path) -> None:
    # A GIS would show an older map's overviews, mask and names in place of this one's.
    for ending in _SIDECARS:
        Path(f'{path}{ending}').unlink(missing_ok=True)
    put_in_place(draft, path)
    put_in_place(Path(f'{draft}{_NAMES}'), Path(f'{path}{_NAMES}'))


def _place(grid: Grid) -> dict[str, object]:
    """A GIS shows the map of a photograph over it, also if EXIF has turned its pixels."""
    if grid.is_plain:
        is_turned = not grid.transform.is_identity
        return dict(transform=Affine(*AS_A_GIS_SHOWS) * grid.transform) if is_turned else {}
    return dict(crs=grid.crs, transform=grid.transform)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        with rasterio.Env(**_SETTINGS), warnings.catch_warnings(), catching_gdal_errors(str(path)):
            warnings.simplefilter('ignore', NotGeoreferencedWarning)
            yield
    except RasterioIOError as error:
        raise OSError(errno.ENOSPC, f'the disk may be full (GDAL: {error})') from error


def _draft(path: Path, grid: Grid, dtype: str, nodata: int, **place: object) -> DatasetWriter:
    layout = dict(tiled=True, blockxsize=_BLOCK, blockysize=_BLOCK, sparse_ok=True, bigtiff='YES')
    profile = dict(dtype=dtype, nodata=nodata, compress='deflate', zlevel=1, **layout, **place)
    return rasterio.open(path, 'w', 'GTiff', grid.width, grid.height, 1, **profile)


def _write_blocks(draft: DatasetWriter, blocks: Iterable[Block]) -> tuple[list[Window], int]:
    """Returns the windows, and a checksum of their pixels."""
    windows, checksum = [], 0
    for window, pixels in blocks:
        draft.write(pixels, 1, GdalWindow(*window))
        windows.append(window)
        checksum = zlib.crc32(pixels.data, checksum)
    return windows, checksum


def _read_back(path: Path, windows: list[Window], checksum: int) -> None:
    """GDAL does not report every write that fails, and reads a block that is lacking as nodata."""
    found = 0
    with rasterio.open(path) as raster:
        for window in windows:
            found = zlib.crc32(raster.read(1, window=GdalWindow(*window)).data, found)
    if found != checksum:
        raise RasterioIOError('it is not whole')


def _write_names(path: Path, key: MapKey, with_categories: bool) -> None:
    """GDAL may have begun the file, for a CRS that a GeoTIFF cannot hold."""

    def add(
        parent: ElementTree.Element, tag: str, text: object = '', **more: str
    ) -> ElementTree.Element:
        child = ElementTree.SubElement(parent, tag, more)
        child.text = str(text)
        return child

    root = ElementTree.parse(path).getroot() if path.exists() else ElementTree.Element('PAMDataset')
    band = add(root, 'PAMRasterBand', band='1')
    if with_categories:
        categories, names = (
            add(band, 'CategoryNames'),
            dict(zip(key.values, key.names, strict=True)),
        )
        for value in range(max(key.values) + 1):
            add(categories, 'Category', names.get(value, ''))
    table = add(band, 'GDALRasterAttributeTable', tableType='thematic')
    for index, (name, (kind, use)) in enumerate(_COLUMNS.items()):
        column = add(table, 'FieldDefn', index=str(index))
        for tag, text in dict(Name=name, Type=kind, Usage=use).items():
            add(column, tag, text)
    for index, (name, value, colour) in enumerate(zip(*key, strict=True)):
        row = add(table, 'Row', index=str(index))
        for cell in (value, name, *colour):
            add(row, 'F', cell)
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, 'utf-8')
