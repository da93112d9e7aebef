"""What a project's labels are like: their classes, and the size and spacing of their objects."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import shapely
from scipy.spatial import KDTree

from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import FilePattern, public_name
from mmext.geo.io.vsi_files import exists
from mmext.geo.labels.formats import read_labels
from mmext.geo.labels.label_file import LabelOptions
from mmext.geo.labels.label_paths import label_files, label_patterns
from mmext.geo.labels.label_source import LabelSource, Objects, spelling
from mmext.geo.labels.yolo import name_files
from mmext.geo.stitching.mosaics import mosaics

from .class_fields import MOST_CLASSES, field_values

ONE_CLASS = 'object'  # For labels that name none.
_POINT_SIZES = 12, 32  # The limits of a size that is guessed from the gaps between points.
_SIZE_PER_GAP = 4 / 3  # A box that shows some of a point's surroundings is learned better.


@dataclass
class Targets:
    classes: list[str]
    objects: list[Objects]  # For each scene.
    point_size: float | None
    point_extent: float | None  # The likely width of what a point marks, in pixels.
    account: str  # Says which labels did not become objects.
    notes: list[str]
    labelled: set[str]  # The paths of the scenes that a label file is for.
    class_map: dict[str, str]

    @classmethod
    def survey(
        cls,
        labels: list[str],
        scenes: list[Scene],
        options: LabelOptions,
        point_size: float | None,
        known: Sequence[str] = (),
        has_background: bool = False,
        numbered: Sequence[str] = (),
    ) -> 'Targets':
        """
        Args:
            known: These classes come first. With ``has_background``, the first is no label's.
            numbered: The names of YOLO's numbers, whatever the files near the labels say.
        """
        patterns, class_map = (
            label_patterns('', labels),
            dict(zip(map(str, count()), numbered, strict=False)),
        )
        listing = options._replace(classes=known[has_background:], mapped=list(class_map))
        own, has_blanks = _classes(patterns, scenes, listing)
        names = [*known, *numbered, *(name for name in own if name not in class_map)]
        firsts = {spelling(name): name for name in reversed(names)}
        classes = [*dict.fromkeys(firsts[spelling(name)] for name in names)] or [ONE_CLASS]
        shown = classes[has_background:]
        if not own and len(shown) > 1:
            raise ValueError(
                f'the labels of {public_name(labels[0])} name no class, and the model has {shown}: '
                'give the field that has them as --label-field'
            )
        # A shape that is drawn in a GIS has no class at first. Where there is only one, it is that.
        if has_blanks and known and len(shown) == 1:
            class_map[''] = shown[0]
        source = LabelSource(patterns, scenes, shown, options, mosaics, point_size or 1, class_map)
        objects = list(map(source.objects, scenes))
        account, notes = source.conclude()
        if '' in class_map:
            notes.append(f'Labels without a class are taken as {class_map[""]!r}.')
        if all(part.crowd.all() for part in objects):
            raise ValueError(
                f'every label of {public_name(labels[0])} is a crowd or difficult: add others'
            )
        is_point = [~shapely.is_geometry(part.outlines) for part in objects]
        extent = point_size
        if not any(map(np.any, is_point)):
            point_size = extent = None
        elif point_size is None:
            gap = _usual_gap(
                [part.boxes[points, :2] for part, points in zip(objects, is_point, strict=True)]
            )
            extent, point_size = _as_side(gap), _as_side(_SIZE_PER_GAP * gap)
            growth = np.array([-1, -1, 1, 1]) * (point_size - 1) / 2
            objects = [
                replace(part, boxes=part.boxes + points[:, None] * growth)
                for part, points in zip(objects, is_point, strict=True)
            ]
            notes.append(
                f'Each point gets a box of {point_size} px, going by how far apart they are. If '
                'your objects have another size, give it as --point-size.'
            )
        return cls(
            classes,
            objects,
            point_size,
            extent,
            account,
            notes,
            source.labelled,
            class_map,
        )

    @property
    def are_points(self) -> bool:
        return not any(shapely.is_geometry(part.outlines).any() for part in self.objects)

    @property
    def sizes(self) -> np.ndarray:
        """The longer side of each object's box."""
        boxes = np.concatenate([part.boxes[~part.crowd] for part in self.objects])
        return (boxes[:, 2:] - boxes[:, :2]).max(axis=1)


def fields_of(
    labels: list[str], scenes: list[Scene], options: LabelOptions
) -> dict[str, Counter[str]]:
    files = label_files(label_patterns('', labels), [scene.path for scene in scenes], options)
    return field_values((path for path in files if files[path] and exists(path)), options.layer)


def _classes(
    patterns: list[FilePattern], scenes: list[Scene], options: LabelOptions
) -> tuple[list[str], bool]:
    """The classes that the labels name, and whether some label has a blank one."""
    labelled = label_files(patterns, [scene.path for scene in scenes], options)
    labelled = {path: its_scenes for path, its_scenes in labelled.items() if its_scenes}
    names, pattern = Counter[str](), patterns[0]
    for path in filter(exists, labelled):
        file = read_labels(path, options._replace(scenes=labelled[path]))
        if (in_file := file.labels.names) is not None:
            names.update(in_file.tolist())
    # Of several spellings, the most common stands for the class.
    spelt = {spelling(name): name for name, _ in reversed(names.most_common())}
    classes = sorted(name for key, name in spelt.items() if key)
    if classes and all(map(str.isdecimal, classes)) and not (options.classes or options.mapped):
        classes.sort(key=int)
        first = next(iter(labelled))
        # YOLO's numbers, where no file names them, are places in the list of classes.
        if first.lower().endswith('.txt') and not any(map(os.path.isfile, name_files(first))):
            classes = list(map(str, range(min(int(classes[-1]), MOST_CLASSES) + 1)))
    if len(classes) > MOST_CLASSES:
        raise ValueError(
            f'{public_name(pattern.path)} has more than {MOST_CLASSES} classes, such as '
            f'{classes[:3]}: choose another --label-field, or leave it out for one class'
        )
    if names and not classes:
        raise ValueError(
            f'the class of every label in {public_name(pattern.path)} is blank: choose another '
            '--label-field, or remove that field'
        )
    return classes, '' in spelt


def _usual_gap(points: list[np.ndarray]) -> float:
    gaps = [KDTree(xy).query(xy, 2)[0][:, 1] for xy in points if len(xy) > 1]
    return float(np.median(np.concatenate(gaps))) if gaps else np.inf


def _as_side(pixels: float) -> int:
    return 4 * round(np.clip(pixels, *_POINT_SIZES) / 4)
