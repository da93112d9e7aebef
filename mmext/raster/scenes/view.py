"""The options that decide which pixels a scene gives, checked."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from rasterio.crs import CRS
from rasterio.errors import CRSError

from mmext.core.options import positive_number, whole_number

from .band_files import Band

_RESAMPLINGS = ('nearest', 'bilinear', 'cubic', 'average')


class View(NamedTuple):
    """The arguments of ``describe_scene``."""

    bands: list[Band] | None = None
    crs: str | None = None
    resolution: float | None = None
    resampling: str = 'nearest'

    @classmethod
    def checked(
        cls,
        bands: Sequence[Band] | None = None,
        crs: str | int | None = None,
        resolution: float | None = None,
        resampling: str = 'nearest',
    ) -> 'View':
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
        )

    @classmethod
    def among(cls, options: Mapping) -> 'View':
        return cls.checked(**{name: options[name] for name in cls()._asdict() if name in options})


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
