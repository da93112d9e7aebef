"""Refuses a raster that has been cut short, where GDAL would not say so."""

import os
import re
from pathlib import Path

import numpy as np
from rasterio.io import DatasetReader

from .files import open_file
from .lengths import refuse_short
from .names import public_name

_STATE_THEIR_LENGTH = ('GPKG', 'MBTiles', 'PCIDSK')


def refuse_damaged(raster: DatasetReader) -> None:
    if raster.driver == 'ENVI':
        _check_envi(raster)
    elif raster.driver in _STATE_THEIR_LENGTH:
        with open_file(raster.files[0]) as file:
            refuse_short(file, raster.files[0])
    if (raster.crs is None or raster.transform.is_identity) and not raster.gcps[0]:
        for path in filter(os.path.isfile, raster.files[:1]):
            _check_sidecars(Path(path), raster.transform.is_identity)


def _check_envi(raster: DatasetReader) -> None:
    """GDAL takes a short ENVI file for a sparse one, and gives zeros for the rest."""
    fields = {name.lower(): value for name, value in raster.tags(ns='ENVI').items()}
    header = next(name for name in raster.files if public_name(name).lower().endswith('.hdr'))
    with open_file(header) as file:
        text = file.read()
    if text.count(b'{') > text.count(b'}') or fields.get('interleave', '').lower() not in (
        ('bsq', 'bil', 'bip') if raster.count > 1 else ('bsq', 'bil', 'bip', '')
    ):
        raise OSError(f'{public_name(header)} is cut short, or lacks its interleave: copy it again')
    if fields.get('file_compression', '0') == '0':
        pixels = raster.width * raster.height * raster.count
        length = int(fields.get('header_offset', 0)) + pixels * np.dtype(raster.dtypes[0]).itemsize
        with open_file(raster.files[0]) as file:
            refuse_short(file, raster.files[0], length)


def _check_sidecars(path: Path, lacks_transform: bool) -> None:
    """GDAL passes over one that it cannot parse, and the scene then has no place."""
    notes, suffix = Path(f'{path}.aux.xml'), path.suffix
    broken = notes.is_file() and not re.search(
        rb'</PAMDataset>|<PAMDataset\s*/>', notes.read_bytes()
    )
    culprits = [notes] if broken else []
    if lacks_transform and suffix:
        worlds = (path.with_suffix(s) for s in ('.wld', f'{suffix}w', f'{suffix[:2]}{suffix[-1]}w'))
        culprits += [w for w in worlds if w.is_file() and len(w.read_bytes().split()) < 6]
    if culprits:
        raise OSError(
            f'{culprits[0]} is cut short, so {path.name} has lost its georeference: copy it again, '
            'or delete it'
        )
