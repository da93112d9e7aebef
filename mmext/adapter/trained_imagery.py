"""What a model's training scenes were like, as its checkpoint keeps it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mmext.core.errors import check_format
from mmext.geo.base_dataset import BaseTileDataset
from mmext.geo.io.encoding import UNSTATED, Encoding
from mmext.geo.io.geometry import pixel_sides
from mmext.geo.io.scene import Scene
from mmext.geo.stretch import glance

from .transforms import RescaleBands, stretch_of

_KEY, _VERSION = 'mmext_imagery', 3
_SAMPLED_SCENES = 32  # Of each dataset.


def levels_of(scene: Scene) -> np.ndarray:
    """Three rows, with a dark, the median and a bright value of each channel."""
    return glance(scene, (1, 50, 99))


def stretch_line(stretch: RescaleBands | None, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The offset and gain by which the model gets ``(value - offset) * gain`` of each channel."""
    if stretch is None:
        return np.zeros(1), np.ones(1)
    fixed = stretch.percentiles is None
    low, high = np.array(stretch.in_range, float, ndmin=2).T if fixed else levels[::2]
    return low, 255 / np.where(high > low, high - low, 255)


def channel_colours(scene: Scene) -> list[str]:
    """How its file tags each channel. Empty where a palette or several files make the channels."""
    is_plain = scene.palette is None and scene.colours
    return [scene.colours[band - 1] for band in scene.bands] if is_plain else []


def sampled(dataset: BaseTileDataset) -> Iterator[Scene]:
    """Files, and not surfaces: ``predict`` checks its imagery file by file."""
    numbers = np.unique(np.linspace(0, dataset.readers.files - 1, _SAMPLED_SCENES).round())
    return (dataset.readers.file(int(number)) for number in numbers)


class TrainedImagery(NamedTuple):
    """docs/records.md says what the fields mean."""

    dtypes: list[str]
    stretched: bool
    bands: list[int]
    colours: list[str]
    metres: list[list[float]]
    low: list[float]
    high: list[float]
    dimmest: list[float]
    encoding: Encoding = UNSTATED
    heeds_all_masks: bool = False  # As in format 1.
    by_file: bool = True  # As in formats 1 and 2.

    @classmethod
    def measure(cls, datasets: Sequence[BaseTileDataset]) -> 'TrainedImagery | None':
        """None if no scene shows anything, or if they differ in their number of channels."""
        scenes, inputs, stretches = [], [], [stretch_of(part) for part in datasets]
        for dataset, stretch in zip(datasets, stretches, strict=True):
            for scene in sampled(dataset):
                scenes.append(scene)
                with suppress(OSError, ValueError):  # Training reports the error when it meets it.
                    levels = levels_of(scene)
                    offset, gain = stretch_line(stretch, levels)
                    if np.isfinite(levels).all() and levels.any():
                        inputs.append((levels - offset) * gain)
        if not inputs or len({scene.channels for scene in scenes}) > 1:
            return None
        lows, _, highs = np.swapaxes(inputs, 0, 1)
        sides = [pixel_sides(scene.grid) for scene in scenes if scene.grid.crs]
        views = {(scene.bands, tuple(channel_colours(scene)[:3])) for scene in scenes}
        bands, colours = views.pop() if len(views) == 1 else ((), ())
        encodings = (encoding for part in datasets for encoding in part.encodings)
        return cls(
            sorted({scene.dtype.name for scene in scenes}),
            any(stretches),
            list(bands),
            list(colours),
            np.percentile(sides, (0, 100), axis=0).tolist() if len(sides) == len(scenes) else [],
            lows.min(axis=0).tolist(),
            highs.max(axis=0).tolist(),
            highs.min(axis=0).tolist(),
            max(encodings, key=UNSTATED.__ne__, default=UNSTATED),
            all(stretch.heeds_all_masks for stretch in stretches if stretch),
            any(stretch.by_file for stretch in stretches if stretch)
            or not any(part.mosaic for part in datasets),
        )

    @classmethod
    def of(cls, meta: Mapping) -> 'TrainedImagery | None':
        if (stored := meta.get(_KEY)) is None:
            return None
        check_format(stored['version'], _VERSION, "the checkpoint's record of its imagery")
        return cls(**{name: value for name, value in stored.items() if name != 'version'})

    def put_into(self, meta: dict) -> None:
        meta[_KEY] = dict(self._asdict(), version=_VERSION)


def restore_stretch(stretch: RescaleBands | None, trained: TrainedImagery | None) -> None:
    """Makes ``stretch`` measure a scene's percentiles as it did for a checkpoint's weights."""
    if stretch and trained is None:  # Such weights are older than surfaces.
        stretch.by_file = True
    elif stretch and trained and trained.stretched:
        stretch.heeds_all_masks, stretch.by_file = trained.heeds_all_masks, trained.by_file
