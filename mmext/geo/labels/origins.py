"""Keeps each feature of a map from ``predict`` with the date or the photograph that showed it.

Such a map has the objects of all dates of a place, and those of all photographs, in one plane.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import public_name

from .label_file import LabelFile
from .matching import match_images

MosaicsOf = Callable[[Sequence[Scene]], list[int]]  # As in stitching, which builds on labels.


class Origins:
    """``files`` has the paths of the scenes that each label file is for."""

    def __init__(
        self, scenes: Sequence[Scene], files: Mapping[str, Sequence[str]], mosaics_of: MosaicsOf
    ) -> None:
        self._scenes, self._files, self._mosaics_of = scenes, files, mosaics_of
        self._known: dict[str, dict[str, int]] = {}

    @cached_property
    def _mosaics(self) -> dict[str, int]:
        return dict(
            zip((s.path for s in self._scenes), self._mosaics_of(self._scenes), strict=True)
        )

    def fit(self, file: LabelFile, origins: np.ndarray, scene: Scene) -> np.ndarray:
        """Which of the file's features, that came from these ``origins``, are for the scene."""
        if file.path not in self._known:
            names = sorted(set(file.labels.origins) - {''})  # type: ignore[arg-type]
            matches = match_images(file.path, names, self._files[file.path])
            self._known[file.path] = {names[n]: self._mosaics[path] for path, n in matches.items()}
        if not (known := self._known[file.path]):  # The field means something else.
            return np.ones(len(origins), bool)
        own = self._mosaics[scene.path]
        if not scene.grid.is_plain:
            return np.array([known.get(name, own) == own for name in origins], bool)
        if '' in origins and len(self._files[file.path]) > 1:
            raise ValueError(
                f"{public_name(file.path)} has features without a 'scene', which could be on any "
                'of the photographs: fill that in'
            )
        return np.array([not name or known.get(name) == own for name in origins], bool)
