"""What the reader of any label format takes and gives."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import shapely

from mmext.geo.io.geometry import apply_affine, onto_grid
from mmext.geo.io.scene import Scene
from mmext.geo.io.view import checked_crs

MAP_FIELDS = ('class', 'scene')  # Every map from `predict` has these.
PIXELS = 'pixels'  # As label_crs: the coordinates are those of the scene's file.


class LabelOptions(NamedTuple):
    """From the dataset's options. A format ignores those that it has no use for."""

    field: str | None  # The attribute that holds the class.
    need_field: bool  # There are several classes, so labels without a class are an error.
    crs: str | None  # Overrides the file's. It may be PIXELS.
    layer: str | None
    scenes: Sequence[str] = ()  # The paths of all scenes that the file may label.
    classes: Sequence[str] = ()  # For a format that gives classes by their number.
    mapped: Sequence[str] = ()  # The keys of class_map.


class OtherFormat(Exception):
    """The file is not in this reader's format. The message, if any, says what is wrong with it."""


@contextmanager
def reading_as(kind: str) -> Iterator[None]:
    """For a file that has been recognised, but may lack a part or have an odd value."""
    try:
        yield
    except KeyError as error:
        raise OtherFormat(f'as {kind}, it lacks the key or id {error}') from error
    except (TypeError, AttributeError, IndexError, ValueError) as error:
        raise OtherFormat(f'as {kind}, it has a value of the wrong type: {error}') from error


@dataclass
class Labels:
    """A row for each label. The geometries are shapely points and polygons."""

    geometries: np.ndarray
    names: np.ndarray | None  # None if the labels have no class.
    crowd: np.ndarray  # True for a region that training and scoring ignore, as COCO's iscrowd.
    boxes: np.ndarray | None = None  # COCO states boxes apart from outlines.
    areas: np.ndarray | None = None  # COCO's stated areas, which scoring uses. NaN where missing.
    origins: np.ndarray | None = None  # In a map from `predict`, the file that showed each.
    rows: np.ndarray | None = None  # The index of each label among all of the file's labels.

    def take(self, rows: np.ndarray) -> 'Labels':
        columns = {name: array[rows] for name, array in vars(self).items() if array is not None}
        return replace(self, **{**columns, 'rows': rows})


class LabelFile(Protocol):
    path: str
    labels: Labels  # All of them, in the file's own coordinates.
    # Counts of 'unusable', 'repaired' and 'orphaned' (no image) labels.
    flaws: Counter
    unlisted: frozenset[str]  # The scenes that a file of many images says nothing of.
    warnings: Sequence[str]  # For the log.
    remedy: str  # For labels that miss every scene.

    def near(self, scene: Scene, margin: float) -> Labels:
        """The labels within ``margin`` pixels of a scene, in the pixels of ``scene.grid``."""

    def whereabouts(self) -> str:
        """Where the labels lie, for the error that says that they miss every scene."""


def checked_label_crs(crs: str | int | None, name: str) -> str | None:
    return PIXELS if crs == PIXELS else checked_crs(crs, name)


def from_file_pixels(labels: Labels, scene: Scene) -> Labels:
    """Moves labels from the pixels of a scene's file to ``scene.grid``, if that is warped."""
    if scene.grid == scene.native:
        return labels
    on_ground = apply_affine(labels.geometries, scene.native.transform)
    on_ground = onto_grid(on_ground, scene.native.crs, scene.grid)
    warped = apply_affine(on_ground, ~scene.grid.transform)
    growth = shapely.area(warped) / shapely.area(labels.geometries).clip(1e-12)
    areas = None if labels.areas is None else labels.areas * growth
    # A warp turns a stated box, which would then be too large: take the box from the outline.
    return replace(labels, geometries=warped, boxes=warped, areas=areas)


def class_name(value: object) -> str:
    """The value as a class name. A missing value gives ''."""
    if value is None or value != value:
        return ''
    # A column of whole numbers with a gap in it is read as floats.
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return f'{value:.0f}' if whole else str(value).strip()
