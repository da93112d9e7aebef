"""What ``mmext init`` is asked for, and what a task has decided for its config."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import shapely
from mmengine.config import Config

from mmext.geo.io.view import Band
from mmext.geo.labels.label_file import LabelOptions
from mmext.geo.tiling.split import GroundSplit

from .base_model import Base, Task
from .bundles import LabelledScenes
from .earlier_model import EarlierModel
from .imagery import Imagery


@dataclass(frozen=True)
class InitOptions:
    """The arguments of ``mmext init``. Paths start from the working folder."""

    scenes: list[str]
    labels: list[str]
    task: Task | None = None
    unlabelled: Literal['background', 'ignore'] | None = None
    model: str | None = None
    label_field: str | None = None
    label_crs: str | None = None
    label_layer: str | None = None
    point_size: float | None = None
    bands: list[Band] | None = None
    aoi: str | None = None
    resolution: float | None = None
    pretrained: bool = True
    replaces: str | None = None  # The config whose split is to be kept.
    earlier: EarlierModel | None = None
    val: LabelledScenes | None = None
    test: LabelledScenes | None = None
    numbered: Sequence[str] = ()  # The classes of a data.yaml.

    @property
    def label_options(self) -> LabelOptions:
        return LabelOptions(self.label_field, False, self.label_crs, self.label_layer)

    @property
    def earlier_split(self) -> GroundSplit | None:
        if self.earlier and self.earlier.split:
            return self.earlier.split
        if self.replaces:
            with suppress(Exception):  # It may be any Python file.
                dataset = Config.fromfile(self.replaces).train_dataloader.dataset
                return GroundSplit.checked(dataset.split)
        return None


class Brief(NamedTuple):
    """What any task starts from."""

    request: InitOptions
    imagery: Imagery
    surveyed: list[shapely.Geometry] | None  # The aoi in each scene.
    given: Base | None  # From --model or --from.
    val: 'Brief | None' = None  # For the user's own validation set.


class Tiles(NamedTuple):
    split: GroundSplit | None  # With part='train'. None beside the user's own validation set.
    train_size: int
    size: int  # For validation and predicting.
    overlap: int
    batch_size: int
    steps: int  # Of an epoch.
    epochs: int
    drop_last: bool = False


@dataclass
class Recipe:
    """Its dicts and lists are parts of a config, whose values may be ``Noted``."""

    base: Base
    model: dict  # What differs from the base's.
    tiles: Tiles
    why_overlap: str
    dataset: dict  # The type, and the options for the labels.
    train_dataset: dict  # Further options, for training alone.
    val_batch_size: int
    load_labels: list[dict]
    distortion: str  # The transform that changes colours.
    pack: dict
    metrics: list
    best_by: str  # The figure that chooses the best checkpoint.
    facts: dict[str, str]  # For the user, as are the notes.
    notes: list[str]
    output: str  # A name for the map.
    turns: bool = False  # Training tiles are turned by any angle.

    @property
    def classes(self) -> Sequence[str]:
        return self.dataset['metainfo']['classes']
