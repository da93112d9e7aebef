"""The options that decide which pixels a scene gives, checked."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
from rasterio.crs import CRS
from rasterio.errors import CRSError

from mmext.core.options import positive_number, whole_number

from .band_files import Band
from .encoding import Encoding, encoding_of

_RESAMPLINGS = ('nearest', 'bilinear', 'cubic', 'average')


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
            raise ValueError(f'give gsd={gsd!r} or resolution={resolution!r}, not both')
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
            scale_offset
            if scale_offset is None or scale_offset is False
            else _encoding(scale_offset),
        )

    @classmethod
    def among(cls, options: Mapping) -> 'View':
        return cls.checked(**{name: options[name] for name in cls()._asdict() if name in options})


def _encoding(option: Sequence) -> Encoding:
    with suppress(TypeError, ValueError):
        pairs = np.array(option, float, ndmin=2)
        if pairs.shape[1:] == (2,) and np.isfinite(pairs).all() and pairs[:, 0].all():
            return encoding_of(pairs)
    raise ValueError(
        f'scale_offset={option!r} must be a pair such as (0.0001, 0), a pair for each channel, or False'
    )


def _band(band: object, bands: Sequence) -> Band:
    return (
        str(band) if isinstance(band, str) and band else whole_number(band, f'bands={bands}: band')
    )


def checked_crs(crs: str | int | None, name: str) -> str | None:
    try:
        return None if crs is None else CRS.from_user_input(crs).to_string()
    except (CRSError, ValueError, TypeError) as error:
        raise ValueError(
            f"{name}={crs!r} is not a CRS ({error}): write it as 'EPSG:4326'"
        ) from None
