"""Keeps each feature of a map from ``predict`` with the date or the photograph that showed it.

Such a map has the objects of all dates of a place, and those of all photographs, in one plane.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from mmext.geo.io.find_scenes import SUFFIXES
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import public_name
from mmext.geo.targets.boxes import centres

from .label_file import LabelFile
from .matching import match_images

_MOSTLY, _MIDDLE = 0.7, 0.2  # The latter is a distance from the centre, in sides of the scene.
MosaicsOf = Callable[[Sequence[Scene]], list[int]]  # As in stitching, which builds on labels.


class Origins:
    """``files`` has the paths of the scenes that each label file is for."""

    def __init__(
        self, scenes: Sequence[Scene], files: Mapping[str, Sequence[str]], mosaics_of: MosaicsOf
    ) -> None:
        self._scenes, self._files, self._mosaics_of = scenes, files, mosaics_of
        self._known: dict[str, tuple[dict[str, int], dict[str, int]]] = {}

    @cached_property
    def _mosaics(self) -> dict[str, int]:
        return dict(
            zip((s.path for s in self._scenes), self._mosaics_of(self._scenes), strict=True)
        )

    def fit(
        self, file: LabelFile, origins: np.ndarray, boxes: np.ndarray, scene: Scene
    ) -> np.ndarray:
        """Which features, that came from these ``origins`` and have these boxes, are for the scene."""
        if file.path not in self._known:
            counts = Counter(file.labels.origins)
            names = sorted(filter(None, counts))
            matches = match_images(file.path, names, self._files[file.path])
            mosaics = {names[n]: self._mosaics[path] for path, n in matches.items()}
            self._known[file.path] = (
                mosaics,
                {name: counts[name] for name in names if name.lower().endswith(SUFFIXES)},
            )
        known, totals = self._known[file.path]
        is_alone = len(self._files[file.path]) == 1
        if not known and (not totals or not scene.grid.is_plain or (is_alone and len(totals) == 1)):
            return np.ones(len(origins), bool)  # The field means something else, or an old name.
        own = self._mosaics[scene.path]
        if not scene.grid.is_plain:
            others = _other_dates(origins, boxes, scene, totals) if own in known.values() else ()
            return np.array(
                [known[n] == own if n in known else n not in others for n in origins], bool
            )
        if not known or ('' in origins and not is_alone):
            fault = "without a 'scene'" if known else f'of other files, such as {min(totals)}'
            raise ValueError(
                f'{public_name(file.path)} has features {fault}, which could be on any of the '
                "photographs: put the name of each one's photograph into its field 'scene'"
            )
        return np.array([not name or known.get(name) == own for name in origins], bool)


def _other_dates(
    origins: np.ndarray, boxes: np.ndarray, scene: Scene, totals: Mapping[str, int]
) -> set[str]:
    """For files that are not among the scenes. A neighbour's features are few, and near the edge."""
    offsets = abs(centres(boxes) / (scene.grid.width, scene.grid.height) - 0.5).max(axis=1)
    inside = Counter(origins[offsets < 0.5])
    mostly = {name for name, total in totals.items() if inside[name] > _MOSTLY * total}
    return mostly | set(origins[offsets < _MIDDLE]) & set(totals)
