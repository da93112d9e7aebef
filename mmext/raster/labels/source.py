"""Finds each scene's objects, and accounts for every label that did not become one."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely

from mmext.raster.scenes.files import exists
from mmext.raster.scenes.geometry import footprint, whereabouts
from mmext.raster.scenes.names import absolute, file_name, is_url, public_name
from mmext.raster.scenes.patterns import FilePattern
from mmext.raster.scenes.scene import Scene

from .classes import Classes, spelling
from .formats import read_labels
from .label_file import LabelFile


@dataclass
class Objects:
    """The objects of one scene, in its pixels."""

    boxes: np.ndarray
    outlines: np.ndarray  # None for the box around a point.
    labels: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray | None = None  # Those that the label file states, and otherwise NaN.

    @classmethod
    def none(cls) -> 'Objects':
        return cls(np.empty((0, 4)), np.empty(0, object), np.empty(0, np.int32), np.empty(0, bool))

    def take(self, rows: np.ndarray) -> 'Objects':
        return replace(
            self, **{name: own[rows] for name, own in vars(self).items() if own is not None}
        )


class LabelSource:
    """Call ``objects`` for every scene, and then ``conclude``."""

    def __init__(
        self,
        ann_file: str,
        classes: Sequence[object],
        label_field: str | None = None,
        point_size: float | None = None,
        crs: str | None = None,
        layer: str | None = None,
        scenes: Sequence[Scene] = (),
        class_map: Mapping | None = None,
        root: str = '',
    ) -> None:
        self._name = public_name(ann_file)
        if not classes or isinstance(classes, str):
            raise ValueError(
                f'ann_file={self._name!r} needs a tuple of class names, not {classes!r}: '
                "give metainfo=dict(classes=('tree',))"
            )
        self._pattern, self._root, self._point_size = ann_file, root, point_size
        self._classes = Classes(classes, class_map)
        self._options = (label_field, len(classes) > 1 or bool(class_map), crs, layer)
        self._file: LabelFile | None = None
        self._scenes = defaultdict(list)  # By their label file.
        for scene in scenes:
            self._scenes[self.path_for(scene)].append(scene.path)
        # Which of a file's labels have met no scene yet.
        self._unplaced: dict[str, np.ndarray] = {}
        self._doubts: list[str] = []
        self._missing: list[str] = []
        self._counts: Counter = Counter()
        self._other_names: Counter = Counter()
        self._spelt: set[str] = set()  # The names that labels have.
        self._misplaced: dict[str, str] = {}
        self._placed: set[str] = set()

    def path_for(self, scene: Scene) -> str:
        return FilePattern(self._pattern, self._root).for_scene(scene.path)

    def objects(self, scene: Scene) -> Objects:
        file = self._open(self.path_for(scene))
        if file is None:
            return Objects.none()
        near = file.near(scene, self._point_size or 0)
        # Rounding keeps an edge that lies on a pixel's border from reaching into the next tile.
        outlines = shapely.transform(near.geometries, lambda xy: xy.round(4))
        boxes = shapely.bounds(outlines if near.boxes is None else near.boxes).round(4)
        points = shapely.get_type_id(outlines) == shapely.GeometryType.POINT
        labels = np.zeros(len(boxes), np.int32)
        if near.names is not None:
            labels[:] = [self._classes.number(name) for name in near.names]
        if (points & (labels >= 0)).any():
            if self._point_size is None:
                raise ValueError(
                    f'{public_name(file.path)} has point labels: set point_size to the side, in pixels, '
                    'of the box to put around each'
                )
            boxes[points] += np.array([-0.5, -0.5, 0.5, 0.5]) * self._point_size
            outlines[points] = None

        grid = scene.grid
        inside = ((boxes[:, :2] < (grid.width, grid.height)) & (boxes[:, 2:] > 0)).all(axis=1)
        if inside.any():
            self._placed.add(file.path)
        elif len(file.labels.crowd) and file.path not in self._misplaced:
            self._misplaced[file.path] = (
                f'{public_name(file.path)}: none of its {len(file.labels.crowd)} labels falls in any scene '
                f'(labels are {file.whereabouts()}; {file_name(scene.path).name} is '
                f'{whereabouts(footprint(grid), grid.crs)}); {file.remedy}'
            )
        keep = inside & (labels >= 0)
        self._counts['objects'] += int(keep.sum())
        assert near.rows is not None
        self._unplaced[file.path][near.rows[keep]] = False
        areas = None if near.areas is None else near.areas[keep]
        return Objects(boxes[keep], outlines[keep], labels[keep], near.crowd[keep], areas)

    def _open(self, path: str) -> LabelFile | None:
        if self._file is not None and self._file.path == path:
            return self._file
        # On a server the question costs a request, and one file for all scenes must be there anyway.
        if (path != self._pattern or not is_url(path)) and not exists(path):
            self._missing.append(path)
            return None
        names = self._classes.names, self._classes.mapped
        self._file = file = read_labels(path, *self._options, self._scenes[path], *names)
        if path not in self._unplaced:
            self._counts.update(file.flaws, labels=len(file.labels.crowd))
            self._doubts += file.doubts
            self._unplaced[path] = wanted = np.ones(len(file.labels.crowd), bool)
            if file.labels.names is not None:
                wanted[:] = [self._classes.number(name) >= 0 for name in file.labels.names]
                self._spelt.update(map(spelling, set(file.labels.names)))
                self._other_names.update(file.labels.names[~wanted].tolist())
        return file

    def conclude(self) -> tuple[str, list[str]]:
        """A line for the log, and warnings. Raises if no object was found at all."""
        counts, others = self._counts, sum(self._other_names.values())
        other_names = [name for name, _ in self._other_names.most_common(20)]
        misplaced = [text for path, text in self._misplaced.items() if path not in self._placed]
        if not self._unplaced:
            raise FileNotFoundError(
                f'no label file matches ann_file={self._name!r} (looked for '
                f'{public_name(absolute(self._missing[0]))}): give one file or a pattern such as '
                "'labels/{stem}.json', or leave it out for no labels"
            )
        if counts['objects'] == 0:
            if others and (others == counts['labels'] or not misplaced):
                raise ValueError(
                    f'{self._name}: the class names in the scenes, {other_names}, match none of '
                    f'classes={self._classes.names}: correct metainfo or label_field, or give a class_map'
                )
            if misplaced:
                raise ValueError(misplaced[0])
            raise ValueError(
                f'{self._name} holds no point or polygon ({counts["unusable"]} empty or other '
                f'geometries, {counts["orphaned"]} labels of images that it does not list): give'
                ' a file with labels, or leave ann_file out'
            )
        outside = sum(int(unplaced.sum()) for unplaced in self._unplaced.values())
        unlabelled = f'{len(self._missing)} scenes without a label file'
        if counts['unlisted']:
            unlabelled += f' and {counts["unlisted"]} that their label file does not list'
        line = (
            f'{counts["objects"]} objects; {unlabelled}; '
            f'left out {others} labels of other classes{f" {other_names}" if others else ""} and '
            f'{counts["unusable"]} empty or unusable geometries; '
            f'repaired {counts["repaired"]} invalid ones; {outside} labels lie outside every scene'
        )
        warning = f'{len(misplaced)} label files miss their scenes, such as '
        warnings = [warning + text for text in misplaced[:1]] + self._doubts[:1]
        if others and (
            unused := [n for n in self._classes.mapped if spelling(n) not in self._spelt]
        ):
            warnings.append(
                f'class_map has {unused}, which no label is called, and the labels of {other_names} '
                'are left out: check the spelling'
            )
        if counts['orphaned']:
            warnings.append(
                f'{self._name}: left out {counts["orphaned"]} labels whose image_id is not among '
                "the file's images"
            )
        return line, warnings
