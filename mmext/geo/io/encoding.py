"""The scale and offset with which a scene stores its values, and conversion between them."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from rasterio.io import DatasetReader

from .scene_names import is_url

# A value is the stored one times the scale, plus the offset. One pair, or one for each channel.
Encoding = tuple[tuple[float, float], ...]

UNSTATED: Encoding = ((1.0, 0.0),)
_SENTINEL_2_BAND = re.compile(r'.*_B(\d\d|8A)(_\d0m)?\.jp2')


def encoding_of(pairs: Sequence[Sequence[float]] | np.ndarray) -> Encoding:
    # Round to 7 digits, since some formats store them as float32.
    rounded = tuple((float(f'{scale:.7g}'), float(f'{offset:.7g}')) for scale, offset in pairs)
    return rounded[:1] if len(set(rounded)) == 1 else rounded


def stated_encoding(raster: DatasetReader, bands: Sequence[int]) -> Encoding:
    stated = encoding_of([(raster.scales[b - 1] or 1, raster.offsets[b - 1]) for b in bands])
    if stated == UNSTATED and _SENTINEL_2_BAND.fullmatch(raster.name) and not is_url(raster.name):
        return _in_product(Path(raster.name).absolute().parent)
    return stated


@lru_cache(maxsize=64)
def _in_product(folder: Path) -> Encoding:
    """ESA's Sentinel-2 products state the encoding in their XML, and not in the band's file."""
    names = ('MTD_MSIL2A.xml', 'MTD_MSIL1C.xml')
    files = (parent / name for parent in folder.parents[:4] for name in names)
    text = next((file.read_bytes() for file in files if file.is_file()), b'')
    steps = re.search(rb'<(?:BOA_)?QUANTIFICATION_VALUE[^>]*>\s*([1-9]\d*)', text)
    added = re.search(rb'<(?:BOA|RADIO)_ADD_OFFSET [^>]*>\s*(-?\d+)', text)
    if steps is None:
        return UNSTATED
    return encoding_of([(1 / int(steps[1]), int(added[1]) / int(steps[1]) if added else 0)])


def conversion(source: Encoding, target: Encoding) -> np.ndarray:
    """Two rows of coefficients: the factor for the stored values, and the term to add."""
    (scale, offset), (new_scale, new_offset) = np.transpose(source), np.transpose(target)
    return np.array(np.broadcast_arrays(scale / new_scale, (offset - new_offset) / new_scale))


def keeps_type(dtype: np.dtype, coefficients: np.ndarray) -> bool:
    factor, term = coefficients
    is_shift = np.allclose(factor, 1) and np.allclose(term, term.round(), 0, 0.01)
    return dtype.kind == 'f' or bool(is_shift)


def converted(pixels: np.ndarray, coefficients: np.ndarray, dtype: np.dtype) -> np.ndarray:
    values = pixels * coefficients[0].astype(np.float32) + coefficients[1].astype(np.float32)
    if dtype.kind != 'f':
        values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


def common_encoding(found: Mapping[Encoding, str]) -> Encoding | None:
    """A shared encoding, if these differ. A file that states none is assumed to have no offset."""
    stated = [encoding for encoding in found if encoding != UNSTATED]
    if UNSTATED in found:
        stated += [encoding_of([(scale, 0) for scale, _ in encoding]) for encoding in stated]
    if len(set(stated)) < 2:
        return None
    return min(stated, key=lambda encoding: (max(abs(offset) for _, offset in encoding), encoding))


def as_option(encoding: Encoding) -> tuple:
    return encoding[0] if len(encoding) == 1 else encoding


def refuse_mixed(found: Mapping[Encoding, str], wanted: Encoding | None = None) -> None:
    """``found`` maps each encoding to a scene's name. The error recommends ``wanted``."""
    if common := common_encoding(found):
        first, second, *_ = (f'{name} has {as_option(pairs)}' for pairs, name in found.items())
        raise ValueError(
            f'the scenes store their values with unlike scales and offsets: {first}, and {second}. '
            f'Give each dataset scale_offset={as_option(wanted or common)}, or scale_offset=False '
            'for a model that was trained on the stored values'
        )
