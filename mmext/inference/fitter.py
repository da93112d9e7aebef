"""Finds the conversions that make each file like the training imagery."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mmext.adapter.input_check import (
    InputWarning,
    check_values,
    gain_to_8_bits,
    matching_bands,
    matching_size,
    needs_8_bits,
    values_mismatch,
)
from mmext.adapter.trained_imagery import TrainedImagery, levels_of
from mmext.core.log import get_logger
from mmext.geo.io.scene import Scene

from .tasks import Fit
from .tile_source import TileSource

_UNITS = {255: '0 to 1', 1: '0 to 255', 1 / 257: '0 to 65535'}  # By the gain to 8 bits.


class _Inspection(NamedTuple):
    scene: Scene
    fit: Fit
    levels: np.ndarray
    warnings: list[InputWarning | None]


class Fitter:
    """Call ``inspect`` for all scenes before ``fit``: a dark scene takes its gain from others."""

    def __init__(self, trained: TrainedImagery, tiles: TileSource) -> None:
        self._trained, self._tiles = trained, tiles
        self._inspections: dict[int, _Inspection] = {}
        self._gains: dict[np.dtype, set[float]] = defaultdict(set)

    def with_bands(self, scene: Scene) -> tuple[Scene, list[int], InputWarning | None]:
        """The scene with the bands to read, and those if they are not the config's."""
        bands, warning = matching_bands(scene, self._trained, bool(self._tiles.example.bands))
        return self._tiles.describe(scene.path, bands) if bands else scene, bands, warning

    def size(self, scene: Scene) -> tuple[list[int], InputWarning | None]:
        (size, warning), options = matching_size(scene, self._trained), self._tiles.example
        if size and (options.resolution or options.view.gsd):
            return [], warning
        if size and warning:
            warning = warning._replace(text=f'{warning.text}. It is resampled')
        return size, warning

    def inspect(self, scenes: Mapping[int, Scene], number: int) -> None:
        scene, bands, band_warning = self.with_bands(scenes[number])
        size, size_warning = self.size(scene)
        try:
            levels = levels_of(scene)
        except OSError:  # Other tiles may be readable. The damage is reported when it is met.
            levels = np.full((3, scene.channels), np.nan)
        gain = None
        if needs_8_bits(scene, self._trained, self._tiles.stretch):
            gain = gain_to_8_bits(scene.dtype, levels)
            self._gains[scene.dtype].update([gain] if gain else [])
        warnings = [band_warning, size_warning]
        self._inspections[number] = _Inspection(scene, Fit(bands, size, gain), levels, warnings)

    def fit(self, number: int) -> Fit:
        scene, fit, levels, warnings = self._inspections[number]
        if needs_8_bits(scene, self._trained, self._tiles.stretch):
            gain = fit.gain or self._borrowed_gain(scene, levels)
            fit, unit = fit._replace(gain=gain), _UNITS[gain]
            text = f'is {scene.dtype}, and the model was trained on uint8: {unit} become that'
            warnings.append(InputWarning(text, text))
            levels = levels * gain
        is_8_bits = bool(fit.gain)
        warnings.append(check_values(scene, levels, self._trained, self._tiles.stretch, is_8_bits))
        return fit

    def _borrowed_gain(self, scene: Scene, levels: np.ndarray) -> float:
        gains = self._gains[scene.dtype]
        if not np.nan_to_num(levels).any():  # It is blank, or could not be read.
            return min(gains, default=1)
        if len(gains) == 1 and levels.min() >= 0 and levels.max() * min(gains) <= 255:
            return min(gains)
        raise values_mismatch(
            scene,
            f'has {scene.dtype} values of {levels.min():.5g} to {levels.max():.5g}, and the model '
            'was trained on uint8',
        )

    def warn(self, numbers: list[int]) -> None:
        texts = defaultdict(list)
        for scene, *_, warnings in (self._inspections[number] for number in numbers):
            for warning in filter(None, warnings):
                texts[warning.kind].append(f'{scene.name} {warning.text}.')
        for first, *others in texts.values():
            more = f' Likewise {len(others)} more of the scenes.' if others else ''
            get_logger().warning(first + more)
