"""Compares a scene with the training imagery: how to convert it, and what to warn of."""

from typing import NamedTuple

import numpy as np

from mmext.geo.io.geometry import pixel_sides
from mmext.geo.io.scene import Scene

from .trained_imagery import TrainedImagery, channel_colours, stretch_line
from .transforms import RescaleBands

_COLOURS = {'red', 'green', 'blue'}
_SAME_SIZE = 1.15  # Pixels that differ by less are taken as they are.
_MOST_COARSER, _MOST_FINER = 4, 64
# By how much values may differ in size: before a warning, and before they must be in another unit.
_ODD, _OTHER_UNIT = 2.5, 30


class InputMismatch(ValueError):
    """The scene is unlike the training imagery, and no conversion is certain."""


class InputWarning(NamedTuple):
    """Of the warnings of one ``kind``, only the first is shown."""

    kind: str
    text: str  # In the message, it follows the scene's name.


def matching_bands(
    scene: Scene, trained: TrainedImagery, given: bool
) -> tuple[list[int], InputWarning | None]:
    """The bands to read, or [] to keep the scene's. ``given``: the config names the bands."""
    colours, wanted = channel_colours(scene)[:3], trained.colours
    is_users_choice = given and list(scene.bands) != trained.bands
    if colours and set(wanted) == _COLOURS and colours != wanted and not is_users_choice:
        if set(scene.colours) >= _COLOURS:
            bands = [scene.colours.index(colour) + 1 for colour in wanted]
            if len(set(bands := [*bands, *scene.bands[3:]])) == len(trained.low):
                text = f'has its colours in another order than in training: bands {bands} are read'
                return bands, InputWarning('order', text)
        elif len(scene.colours) >= max(trained.bands):
            text = (
                f'does not tag its colours, so bands {trained.bands[:3]} are taken for '
                f'{", ".join(wanted)}, as in training. If that is wrong, give the dataset its bands'
            )
            return trained.bands, InputWarning('untagged', text)
    if scene.channels != len(trained.low):
        raise InputMismatch(
            f'{scene.name} gives {scene.channels} bands, and the model was trained on '
            f'{len(trained.low)}: choose those with test_dataloader.dataset.bands'
        )
    return [], None


def matching_size(scene: Scene, trained: TrainedImagery) -> tuple[list[int], InputWarning | None]:
    """The width and height that give the training resolution, or [] if the scene has it now."""
    if not trained.metres:
        return [], None
    finest, coarsest = np.array(trained.metres)
    if scene.grid.crs is None:
        text = f'has no CRS, so its pixels are taken to be of {_metres(coarsest)}, as in training'
        return [], InputWarning('unplaced', text)
    sides = pixel_sides(scene.grid)
    factors = sides / (wanted := np.clip(sides, finest, coarsest))
    if max(factors.max(), 1 / factors.min()) <= _SAME_SIZE:
        return [], None
    fact = f'has pixels of {_metres(sides)}, and the model was trained on {_metres(wanted)}'
    if not (factors.min() >= 1 / _MOST_FINER and factors.max() <= _MOST_COARSER):
        raise InputMismatch(
            f'{scene.name} {fact}, which is too far to resample: check its georeference, or train '
            'on such imagery'
        )
    size = np.maximum(np.round(factors * (scene.grid.width, scene.grid.height)), 1).astype(int)
    if factors.max() > _SAME_SIZE:
        return size.tolist(), InputWarning('coarse', f'{fact}, so expect more misses')
    return size.tolist(), InputWarning('fine', fact)


def _metres(sides: np.ndarray) -> str:
    return ' x '.join(dict.fromkeys(f'{float(f"{side:.2g}"):g}' for side in sides)) + ' m'


def needs_8_bits(scene: Scene, trained: TrainedImagery, stretch: RescaleBands | None) -> bool:
    was_8_bits = trained.dtypes == ['uint8'] and not trained.stretched
    return was_8_bits and stretch is None and scene.dtype != np.uint8


def gain_to_8_bits(dtype: np.dtype, levels: np.ndarray) -> float | None:
    """For the three ways in which 8-bit imagery is kept in a wider type. Otherwise None."""
    low, high = np.min(levels), np.max(levels)
    if not (low >= 0 and high > 0):
        return None
    if dtype.kind == 'f' and high <= 1:
        return 255
    if 32 <= high <= 255:
        return 1
    return 1 / 257 if dtype == np.uint16 and high >= 2**14 else None


def check_values(
    scene: Scene,
    levels: np.ndarray,
    trained: TrainedImagery,
    stretch: RescaleBands | None,
    is_made_8_bits: bool = False,
) -> InputWarning | None:
    """``levels`` are the scene's. Raises if they can only be in another unit than in training."""
    dtype = 'uint8' if is_made_8_bits else scene.dtype.name
    if not (np.isfinite(levels).all() and np.ptp(levels, axis=0).any()):
        return None  # A blank scene is like any other.
    offset, gain = stretch_line(stretch, levels)
    if len(gain) not in (1, levels.shape[1]):
        return None  # RescaleBands refuses that.
    low, high, dimmest = np.array([trained.low, trained.high, trained.dimmest]) / gain + offset
    for channel, colour in enumerate(channel_colours(scene)):
        is_flat = levels[0, channel] == levels[2, channel]
        if colour == 'alpha' and is_flat and low[channel] < high[channel]:
            raise InputMismatch(
                f'band {scene.bands[channel]} of {scene.name} only marks which pixels are empty, '
                'where the model was trained on an image, such as near-infrared: train on the '
                'bands that this imagery has'
            )

    brighter = abs(levels[1]).max() / max(abs(np.r_[low, high]).max(), 1e-30)
    dimmer = abs(dimmest).max() / abs(levels).max()
    fact = (
        f'has{", once converted," * is_made_8_bits} {dtype} values of {levels.min():.5g} to '
        f'{levels.max():.5g}, and the model '
        f'expects {low.min():.5g} to {high.max():.5g}'
    )
    # Water and clouds are far from the usual too, so a scene of the same type gets more tolerance.
    is_same_type = dtype in trained.dtypes
    may_be_natural = is_same_type and dtype == 'uint8' and stretch is None
    if max(brighter, dimmer) > (_OTHER_UNIT if is_same_type else _ODD) and not may_be_natural:
        raise values_mismatch(scene, fact)
    slack = (high - low) / 10
    outside = (levels[1] < low - slack) | (levels[1] > high + slack)
    if outside.any():
        fact += f'. Channel {outside.argmax() + 1} is mostly outside its range'
    if outside.any() or dimmer > _ODD:
        return InputWarning('values', f'{fact}. Check its map by eye')
    return None


def values_mismatch(scene: Scene, fact: str) -> InputMismatch:
    return InputMismatch(
        f'{scene.name} {fact}: convert it, as with gdal_translate -scale, or give its range to a '
        "RescaleBands after LoadRasterTile in test_dataloader's pipeline"
    )
