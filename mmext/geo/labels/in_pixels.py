"""Labels in the pixels of the scenes' files, and the shapes that labelling tools draw there."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely
from shapely import affinity

from mmext.core.options import option
from mmext.geo.io.geometry import apply_affine, polygonal
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import file_name, public_name

from .label_file import Labels, class_name, from_file_pixels
from .matching import match_images, namesake_warnings

Size = tuple[float, float]  # Width and height. A side that is not above 0 is unknown.


class PixelFile:
    """One image's labels, unless ``images`` says which image each is for.

    Args:
        scenes: The paths of all scenes that the file may label.
        sizes: The image sizes that the file states, by image name, or under '' for a single image.
        in_shares: The coordinates are shares of the image's sides.
    """

    remedy = "its coordinates must be the scene's own pixels"
    unlisted = frozenset[str]()

    def __init__(
        self,
        path: str,
        labels: Labels,
        scenes: Sequence[str],
        images: Sequence[str] | None = None,
        sizes: Mapping[str, Size] | None = None,
        in_shares: bool = False,
    ) -> None:
        self.path, self._sizes, self._in_shares = path, dict(sizes or {}), in_shares
        is_point = shapely.get_type_id(labels.geometries) == shapely.GeometryType.POINT
        usable = is_point | (shapely.area(labels.geometries) > 0)
        self.labels = labels.take(np.flatnonzero(usable))
        self.flaws = Counter(unusable=int((~usable).sum()))
        self.warnings: Sequence[str] = ()
        # For a file of one image: the name that it states, if any.
        self.image = '' if images is None else None
        self._rows: dict[str, list[int]] | None = None  # By scene.
        self._image_of: dict[str, str] = {}
        self._names = list(dict.fromkeys([*self._sizes, *images])) if images is not None else []
        if images is not None:
            self._assign_to_scenes(np.array(images, object)[usable].tolist(), scenes)
        elif len(scenes) > 1 and usable.any():
            raise ValueError(
                f"{public_name(path)} has one image's pixels, but would label both "
                f'{public_name(scenes[0])} and {public_name(scenes[1])}: give each scene its own '
                f"file, as in {option('ann_file')}='{{dir}}/{{stem}}"
                f"{file_name(path).suffix}', or give a CSV file a column image_path"
            )

    @classmethod
    def of_one_image(
        cls,
        path: str,
        labels: Labels,
        scenes: Sequence[str],
        image: str = '',
        size: Size = (0, 0),
        in_shares: bool = False,
    ) -> 'PixelFile':
        # A label file keeps the old name of a renamed image, so use it only to tell scenes apart.
        name = image if len(scenes) > 1 else ''
        images = [name] * len(labels.crowd) if name else None
        file = cls(path, labels, scenes, images, {name: size}, in_shares)
        file.image = image
        return file

    def _assign_to_scenes(self, images: list[str], scenes: Sequence[str]) -> None:
        by_image = defaultdict(list)
        for row, image in enumerate(images):
            by_image[image].append(row)
        matches = match_images(self.path, self._names, scenes)
        self._rows = {scene: by_image[self._names[number]] for scene, number in matches.items()}
        self._image_of = {scene: self._names[number] for scene, number in matches.items()}
        unlisted = [scene for scene in scenes if scene not in matches]
        self.unlisted = frozenset(unlisted)
        self.remedy = f"each image's name must end as its scene's path does, and {self.remedy}"
        self.warnings = namesake_warnings(self.path, unlisted, self._names, 'correct the name')

    def whereabouts(self) -> str:
        x, y = np.median(shapely.get_coordinates(self.labels.geometries), axis=0)
        images = f' of images named like {sorted(self._names)[:3]}' if self._names else ''
        return f'near the pixel x={x:.0f}, y={y:.0f}{images}'

    def near(self, scene: Scene, margin: float) -> Labels:
        size = self._sizes.get(self._image_of.get(scene.path, ''), (0, 0))
        check_size(self.path, size, scene)
        every = range(len(self.labels.crowd))
        rows = every if self._rows is None else self._rows.get(scene.path, [])
        labels = self.labels.take(np.array(rows, int))
        if self._in_shares:
            sides = (scene.native.width, 0, 0, 0, scene.native.height, 0)
            labels = replace(labels, geometries=apply_affine(labels.geometries, sides))
        return from_file_pixels(labels, scene)


def check_size(label_path: str, size: Size, scene: Scene) -> None:
    """Labels that were drawn on a smaller copy of a scene would all be in the wrong place."""
    actual = scene.native.width, scene.native.height
    stated = tuple(int(side) if side > 0 else real for side, real in zip(size, actual, strict=True))
    if stated != actual:
        turned = scene.orientation.transposed and stated == actual[::-1]
        remedy = (
            'its EXIF orientation turns it. If the labels are for the turned image, swap their '
            'width and height; if not, remove the orientation from the file'
            if turned
            else "these labels must be in the scene's own pixels"
        )
        raise ValueError(
            f'{public_name(label_path)} labels {file_name(scene.path).name} at {stated} pixels, '
            f'but {scene.name} has {actual}: {remedy}'
        )


class DrawnShape(NamedTuple):
    shape: shapely.Geometry | None  # None for a shape without an area, such as a line.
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


def gathered(drawn: Iterable[DrawnShape]) -> tuple[Labels, list[str]]:
    """The labels, and the image of each."""
    objects: dict[Hashable, DrawnShape] = {}
    for number, item in enumerate(drawn):
        is_part = item.group is not None and shapely.area(item.shape) > 0
        key = (item.image, item.name, item.group) if is_part else number
        if key in objects:
            item = item._replace(shape=shapely.union(objects[key].shape, item.shape))
        objects[key] = item
    labels = Labels(
        np.array([item.shape for item in objects.values()], object),
        np.array([class_name(item.name) for item in objects.values()], object),
        np.array([item.ignored for item in objects.values()], bool),
    )
    return labels, [item.image for item in objects.values()]
