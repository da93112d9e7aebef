"""The shapes that labelling tools draw, and their gathering into ``Labels``."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import shapely
from shapely import affinity

from mmext.geo.io.geometry import polygonal

from .label_file import Labels, class_name


class Drawn(NamedTuple):
    shape: shapely.Geometry | None  # None for one without an area, such as a line.
    name: object
    image: str = ''
    group: Hashable = None  # Areas of one image and class with the same group are one object.
    ignored: bool = False


def polygon(points: Sequence | np.ndarray) -> shapely.Geometry | None:
    corners = np.array(points, float).reshape(-1, 2)
    is_usable = len(corners) >= 3 and np.isfinite(corners).all()
    return polygonal(shapely.Polygon(corners)) if is_usable else None


def ellipse(
    x: float, y: float, across: float, down: float, degrees: float = 0
) -> shapely.Geometry | None:
    """``across`` and ``down`` are its radii."""
    if not np.isfinite(x + y + across + down + degrees):
        return None
    upright = affinity.scale(shapely.Point(x, y).buffer(1), across, down)
    return affinity.rotate(upright, degrees, origin=(x, y))


def gathered(drawn: Iterable[Drawn]) -> tuple[Labels, list[str]]:
    """The labels, and the image of each."""
    objects: dict[Hashable, Drawn] = {}
    for number, one in enumerate(drawn):
        is_part = one.group is not None and shapely.area(one.shape) > 0
        key = (one.image, one.name, one.group) if is_part else number
        whole = objects[key].shape | one.shape if key in objects else one.shape  # type: ignore[operator]
        objects[key] = one._replace(shape=whole)
    listed = list(objects.values())
    labels = Labels(
        np.array([one.shape for one in listed], object),
        np.array([class_name(one.name) for one in listed], object),
        np.array([one.ignored for one in listed], bool),
    )
    return labels, [one.image for one in listed]
