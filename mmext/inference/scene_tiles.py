"""Loads the tiles of one scene for the model. A file that cannot be read is a gap in its tiles."""

import copy
from dataclasses import replace

import numpy as np

from mmext.core.tokens import without_tokens
from mmext.geo.io.grid import Window
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import is_url
from mmext.geo.io.surface import pieces_of

from .tasks import Fit
from .tile_source import TileSource, with_pieces


class SceneTiles:
    def __init__(self, source: TileSource, scene: Scene, fit: Fit) -> None:
        self.scene, self.tiling, self._pieces = scene, source.tiling(scene), pieces_of(scene)
        self._source = source
        self._dataset, self._numbers = source.dataset(scene, fit), self.tiling.on(scene)

    def load(self, tile: int, faults: list[tuple[int, str]]) -> dict | None:
        """The packed sample, or None if it shows nothing. Adds to the task's ``faults``."""
        index = int(self._numbers.searchsorted(tile))
        window = tuple(self.tiling.windows(np.array([tile]))[0].tolist())
        numbers = self._pieces.meeting(window)[0].tolist()
        # Each further request for a remote file would be retried for long.
        lost = {n: e for n, e in faults if n in numbers and is_url(self._pieces.scenes[n].path)}
        sample = None
        try:
            if not lost:
                sample = self._dataset[index]
        except OSError as error:
            lost = self._unreadable(window, numbers) or dict.fromkeys(numbers, _text(error))
        if lost and (rest := [number for number in numbers if number not in lost]):
            try:
                sample = self._of_pieces(index, rest)
            except OSError as error:
                lost |= dict.fromkeys(rest, _text(error))
        faults += lost.items()
        valid = sample and sample['data_samples'].get('valid_bits')
        return sample if valid is None or valid.any() else None

    def _unreadable(self, window: Window, numbers: list[int]) -> dict[int, str]:
        errors = {}
        parts = self._dataset.readers[0].file_parts(window) if len(numbers) > 1 else ()
        for number, (reader, inner, *_) in zip(numbers, parts, strict=False):
            try:
                reader.valid_pixels(inner, reader.read(inner))
                if not self._source.stretches_as_one:
                    self._source.measure(reader)
            except OSError as error:
                errors[number] = _text(error)
        return errors

    def _of_pieces(self, index: int, numbers: list[int]) -> dict:
        dataset, reader = copy.copy(self._dataset), self._dataset.readers[0]
        if self._source.stretches_as_one:
            self._source.measure(reader)
        # With the same version, it finds the ranges that were measured on the whole surface.
        scene = replace(with_pieces(reader.scene, numbers), version=reader.scene.version)
        dataset.readers = [replace(reader, scene=scene)]  # type: ignore[assignment]
        return dataset[index]


def _text(error: OSError) -> str:
    return without_tokens(str(error))
