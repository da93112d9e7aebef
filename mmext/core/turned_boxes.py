"""Turned boxes as labelling tools give them. The runner reads these too, without the raster extra."""

import math
from collections.abc import Mapping, Sequence

import numpy as np


def turned_corners(
    box: Sequence[float], degrees: float, pivot: Sequence[float] | None = None
) -> np.ndarray:
    """Turns a box (x, y, width, height) clockwise on the screen, by default about its centre."""
    x, y, width, height = box
    centre = np.array((x + width / 2, y + height / 2) if pivot is None else pivot)
    corners = np.array([(x, y), (x + width, y), (x + width, y + height), (x, y + height)])
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return ((corners - centre) @ np.array([(cos, sin), (-sin, cos)]) + centre).round(6)


def cvat_rotation(annotation: Mapping) -> float:
    """CVAT's COCO export gives a turned box as it was before the turn, and the angle apart."""
    attributes = annotation.get('attributes')
    angle = attributes.get('rotation') if isinstance(attributes, Mapping) else None
    is_box = not annotation.get('segmentation')  # An outline has been turned already.
    return float(angle) % 180 if is_box and isinstance(angle, int | float) else 0
