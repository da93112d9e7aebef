"""The options that decide which pixels a scene gives, also where it has a file for each band."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
from rasterio.crs import CRS
from rasterio.errors import CRSError

from mmext.core.options import option, positive_number, whole_number

from .encoding import Encoding, encoding_of
from .scene_names import BAND, is_url, public_name

Band = int | str

# Sentinel-2's level 2A has a folder for each resolution, and some bands in more than one.
_SENTINEL_2 = re.compile(r'(.*\bR)(10|20|60)(m/[^/]*\{band\}_)\2(m\.\w+)')
_RESAMPLINGS = ('nearest', 'bilinear', 'cubic', 'average')


def band_scenes(
    pattern: str, bands: Sequence[Band], expand: Callable[[str], list[str]]
) -> list[str]:
    """Each scene that has a file for any of ``bands``, as a path with ``{band}`` in it."""
    if not bands:
        raise ValueError(
            f'{public_name(pattern)} has a file for each band, so it needs their names, as in '
            "bands=('B02', 'B03', 'B04')"
        )
    found = set()
    for band in map(str, bands):
        for path in expand(pattern.replace(BAND, band)):
            found.add(_at_resolution(_with_marker(path, band, pattern), 10))
    return sorted(found)


def _with_marker(path: str, band: str, pattern: str) -> str:
    """Puts ``{band}`` back. The band's name may occur elsewhere too, like 4 in ``2024_B4.tif``."""
    ending = '*' + re.sub(r'^~|\*\*/', '*', pattern).lower()

    def candidates() -> Iterator[str]:
        places = [match.start() for match in re.finditer(re.escape(band), path)]
        for chosen in combinations(reversed(places), pattern.count(BAND)):
            marked = path
            for place in chosen:
                marked = marked[:place] + BAND + marked[place + len(band) :]
            yield marked

    return max(candidates(), key=lambda marked: fnmatchcase(marked.lower(), ending))


def _at_resolution(path: str, metres: int) -> str:
    match = _SENTINEL_2.fullmatch(path)
    return f'{match[1]}{metres}{match[3]}{metres}{match[4]}' if match else path


def band_file(path: str, band: Band) -> str:
    """The band's file, at the finest resolution that the scene has."""
    if is_url(path):
        return path.replace(BAND, str(band))
    files = [_at_resolution(path, metres).replace(BAND, str(band)) for metres in (10, 20, 60)]
    if file := next(filter(os.path.isfile, files), None):
        return file
    raise FileNotFoundError(
        f'the scene {public_name(path)} lacks the band {band!r}: there is no '
        f'{public_name(files[0])}. Add that file, or leave the band out of bands.'
    )


class View(NamedTuple):
    """The arguments of ``describe_scene``."""

    bands: list[Band] | None = None
    crs: str | None = None
    resolution: float | None = None
    resampling: str = 'nearest'
    gsd: float | None = None
    scale_offset: Encoding | Literal[False] | None = None

    @classmethod
    def checked(
        cls,
        bands: Sequence[Band] | None = None,
        crs: str | int | None = None,
        resolution: float | None = None,
        resampling: str = 'nearest',
        gsd: float | None = None,
        scale_offset: Sequence | Literal[False] | None = None,
    ) -> 'View':
        if gsd is not None and resolution is not None:
            raise ValueError(f'give {option("gsd")}={gsd!r} or resolution={resolution!r}, not both')
        if resampling not in _RESAMPLINGS:
            raise ValueError(f'resampling={resampling!r} must be one of {_RESAMPLINGS}')
        is_list = isinstance(bands, Sequence | np.ndarray) and not isinstance(bands, str)
        if bands is not None and not (is_list and len(bands)):
            raise ValueError(
                f'bands={bands!r} must be a list of band numbers, as in [3, 2, 1], or names'
            )
        return cls(
            None if bands is None else [_band(band, bands) for band in bands],
            checked_crs(crs, 'crs'),
            None if resolution is None else positive_number(resolution, 'resolution'),
            resampling,
            None if gsd is None else positive_number(gsd, 'gsd'),
            _encoding(scale_offset),
        )

    @classmethod
    def among(cls, options: Mapping) -> 'View':
        return cls.checked(**{name: options[name] for name in cls._fields if name in options})


def _encoding(given: Sequence | Literal[False] | None) -> Encoding | Literal[False] | None:
    if given is None or given is False:
        return given
    with suppress(TypeError, ValueError):
        pairs = np.array(given, float, ndmin=2)
        if pairs.shape[1:] == (2,) and np.isfinite(pairs).all() and pairs[:, 0].all():
            return encoding_of(pairs)
    raise ValueError(
        f'scale_offset={given!r} must be a pair such as (0.0001, 0), a pair for each channel, '
        'or False'
    )


def _band(band: Band, bands: Sequence[Band]) -> Band:
    is_name = isinstance(band, str) and band
    return str(band) if is_name else whole_number(band, f'bands={bands}: band')


def checked_crs(crs: str | int | None, name: str) -> str | None:
    try:
        return None if crs is None else CRS.from_user_input(crs).to_string()
    except (CRSError, ValueError, TypeError) as error:
        raise ValueError(
            f"{name}={crs!r} is not a CRS ({error}): write it as 'EPSG:4326'"
        ) from None
