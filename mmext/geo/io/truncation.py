"""Refuses a raster that has been cut short, where GDAL would not say so."""

import os
import re
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
from rasterio.enums import MaskFlags
from rasterio.io import DatasetReader

from mmext.core.log import get_logger

from .scene_names import public_name
from .vsi_files import open_file

_STATE_THEIR_LENGTH = ('GPKG', 'MBTiles', 'PCIDSK')
_WITHOUT_MASK_FILE = {MaskFlags.all_valid, MaskFlags.nodata, MaskFlags.alpha}


def _stated_length(head: bytes, suffix: str) -> int:
    """The length that a file's first 100 bytes state, or 0 for a format that states none."""
    if suffix in ('.shp', '.shx'):
        return max(100, 2 * int.from_bytes(head[24:28], 'big'))
    if suffix == '.dbf':
        records, header, record = struct.unpack_from('<IHH', head.ljust(12, b'\0'), 4)
        return max(32, header + records * record)
    if head.startswith(b'SQLite format 3'):
        page, pages = (int.from_bytes(part, 'big') for part in (head[16:18], head[28:32]))
        return max(100, (65536 if page == 1 else page) * pages)
    if head.startswith(b'PCIDSK  ') and head[16:32].strip().isdigit():
        return 512 * int(head[16:32])
    return 0


def refuse_short(file: BinaryIO, path: str, length: int | None = None) -> None:
    """Raises if the file is shorter than ``length``, by default the length in its header."""
    name = public_name(path)
    length = length or _stated_length(file.read(100), os.path.splitext(name)[1].lower())
    if (size := file.seek(0, os.SEEK_END)) < length:
        raise OSError(f'{name} is cut short, at {size:,} of {length:,} bytes: copy it again')


def refuse_damaged(raster: DatasetReader) -> None:
    if raster.driver == 'ENVI':
        _check_envi(raster)
    elif raster.driver == 'PCIDSK' and raster.block_shapes[0][0] > 1:
        # The length in its header includes space that was only reserved.
        get_logger().warning(
            f'{public_name(raster.name)} is a tiled PCIDSK file, which could be cut short without '
            'an error: to be sure, convert the original to GeoTIFF'
        )
    elif raster.driver in _STATE_THEIR_LENGTH:
        with open_file(raster.files[0]) as file:
            refuse_short(file, raster.files[0])
    mask = f'{raster.name}.msk'
    if os.path.isfile(mask) and _WITHOUT_MASK_FILE.intersection(raster.mask_flag_enums[0]):
        raise OSError(f'{mask} is cut short, or is no mask: copy it again, or delete it')
    if (raster.crs is None or raster.transform.is_identity) and not raster.gcps[0]:
        for path in filter(os.path.isfile, raster.files[:1]):
            _check_sidecars(Path(path), raster.transform.is_identity)


def _check_envi(raster: DatasetReader) -> None:
    """GDAL takes a short ENVI file for a sparse one, and gives zeros for the rest."""
    fields = {name.lower(): value for name, value in raster.tags(ns='ENVI').items()}
    header = next(name for name in raster.files if public_name(name).lower().endswith('.hdr'))
    with open_file(header) as file:
        text = re.sub(rb'(?m)^\s*;.*', b'', file.read())
    interleaves = ('bsq', 'bil', 'bip') if raster.count > 1 else ('bsq', 'bil', 'bip', '')
    has_interleave = fields.get('interleave', '').lower() in interleaves
    if text.count(b'{') > text.count(b'}') or not has_interleave:
        raise OSError(f'{public_name(header)} is cut short, or lacks its interleave: copy it again')
    if fields.get('file_compression', '0') == '0':
        pixels = raster.width * raster.height * raster.count
        offset = int(re.sub(r'\D.*', '', fields.get('header_offset', '').strip()) or 0)
        length = offset + pixels * np.dtype(raster.dtypes[0]).itemsize
        with open_file(raster.files[0]) as file:
            refuse_short(file, raster.files[0], length)


def _check_sidecars(path: Path, lacks_transform: bool) -> None:
    """GDAL ignores a sidecar that it cannot parse, and the scene then loses its georeference."""
    aux, suffix = Path(f'{path}.aux.xml'), path.suffix
    broken = aux.is_file() and not re.search(rb'</PAMDataset>|<PAMDataset\s*/>', aux.read_bytes())
    culprits = [aux] if broken else []
    if lacks_transform and suffix:
        worlds = (path.with_suffix(s) for s in ('.wld', f'{suffix}w', f'{suffix[:2]}{suffix[-1]}w'))
        culprits += [w for w in worlds if w.is_file() and len(w.read_bytes().split()) < 6]
    if culprits:
        raise OSError(
            f'{culprits[0]} is cut short, so {path.name} may have lost its georeference: '
            'copy it again, or delete it'
        )
