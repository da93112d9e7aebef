"""Works out each scene's ``Fit``, and words one warning for all scenes with the same doubt."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from mmengine.logging import MMLogger

from mmext.det.input_check import (
    Doubt,
    bands_like,
    doubt_of_values,
    gain_to_8_bits,
    needs_8_bits,
    size_like,
    unlike_values,
)
from mmext.det.trained_imagery import TrainedImagery, levels_of
from mmext.geo.io.scene import Scene

from .tasks import Fit
from .tile_source import TileSource

_UNITS = {255: '0 to 1', 1: '0 to 255', 1 / 257: '0 to 65535'}  # By the gain to 8 bits.


class _Look(NamedTuple):
    scene: Scene
    fit: Fit
    levels: np.ndarray
    doubts: list[Doubt | None]


class Fitter:
    """``look`` at all scenes comes first, since a dark scene takes its unit from the others."""

    def __init__(self, trained: TrainedImagery, tiles: TileSource) -> None:
        self._trained, self._tiles = trained, tiles
        self._looks: dict[int, _Look] = {}
        self._gains: dict[np.dtype, set[float]] = defaultdict(set)

    def look(self, scenes: Mapping[int, Scene], number: int) -> None:
        scene, trained, options = scenes[number], self._trained, self._tiles.example
        bands, band_doubt = bands_like(scene, trained, bool(options.bands))
        if bands:
            scene = self._tiles.describe(scene.path, Fit(bands, [], None))
        size, size_doubt = size_like(scene, trained)
        if size and (options.resolution or options.view.gsd):
            size = []
        elif size and size_doubt:
            size_doubt = size_doubt._replace(text=f'{size_doubt.text}. It is resampled')
        try:
            levels = levels_of(scene)
        except OSError:  # Its other tiles may be whole, and the damage is named when it is met.
            levels = np.full((3, scene.channels), np.nan)
        gain = None
        if needs_8_bits(scene, trained, self._tiles.stretch):
            gain = gain_to_8_bits(scene.dtype, levels)
            self._gains[scene.dtype].update([gain] if gain else [])
        self._looks[number] = _Look(scene, Fit(bands, size, gain), levels, [band_doubt, size_doubt])

    def fit(self, number: int) -> Fit:
        scene, fit, levels, doubts = self._looks[number]
        if needs_8_bits(scene, self._trained, self._tiles.stretch):
            fit = fit._replace(gain=(gain := fit.gain or self._borrowed_gain(scene, levels)))
            text = (
                f'is {scene.dtype}, and the model was trained on uint8: {_UNITS[gain]} become that'
            )
            doubts.append(Doubt(text, text))
            levels = levels * gain
        is_8_bits = bool(fit.gain)
        doubts.append(doubt_of_values(scene, levels, self._trained, self._tiles.stretch, is_8_bits))
        return fit

    def _borrowed_gain(self, scene: Scene, levels: np.ndarray) -> float:
        gains = self._gains[scene.dtype]
        if not np.nan_to_num(levels).any():  # It is blank, or could not be read.
            return min(gains, default=1)
        if len(gains) == 1 and levels.min() >= 0 and levels.max() * min(gains) <= 255:
            return min(gains)
        raise unlike_values(
            scene,
            f'has {scene.dtype} values of {levels.min():.5g} to {levels.max():.5g}, and the model '
            'was trained on uint8',
        )

    def warn(self, numbers: list[int]) -> None:
        texts = defaultdict(list)
        for scene, *_, doubts in (self._looks[number] for number in numbers):
            for doubt in filter(None, doubts):
                texts[doubt.kind].append(f'{scene.name} {doubt.text}.')
        for first, *others in texts.values():
            more = f' Likewise {len(others)} more of the scenes.' if others else ''
            MMLogger.get_current_instance().warning(first + more)
