"""Finds each scene's objects, and accounts for every label that did not become one."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely

from mmext.core.options import option
from mmext.geo.io.geometry import footprint, whereabouts
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import FilePattern, absolute, file_name, is_url, public_name
from mmext.geo.io.vsi_files import exists
from mmext.geo.targets.boxes import centres

from .formats import read_labels
from .label_file import LabelFile, LabelOptions, class_name
from .label_paths import label_files
from .origins import MosaicsOf, Origins
from .vector import VectorFile

_EDGE = 2  # Pixels by which a hand-drawn label may miss the edge of a scene.
OTHER = -1  # The number of a class that the dataset does not have.


@dataclass
class Objects:
    """The objects of one scene, in its pixels."""

    boxes: np.ndarray
    outlines: np.ndarray  # None for the box around a point.
    labels: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray | None = None  # The areas that the label file states, and otherwise NaN.
    clipped: np.ndarray | None = None  # At the scene's edge, where its label file may have cut it.
    ids: np.ndarray | None = None  # The same wherever one label of one label file is seen.

    @classmethod
    def none(cls) -> 'Objects':
        return cls(np.empty((0, 4)), np.empty(0, object), np.empty(0, np.int32), np.empty(0, bool))

    @classmethod
    def joined(cls, parts: Sequence['Objects']) -> 'Objects':
        if len(parts) < 2:
            return parts[0] if parts else cls.none()
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def take(self, rows: np.ndarray) -> 'Objects':
        columns = {name: array[rows] for name, array in vars(self).items() if array is not None}
        return replace(self, **columns)


class LabelSource:
    """Call ``objects`` for every scene, and then ``conclude``."""

    def __init__(
        self,
        patterns: Sequence[FilePattern],
        scenes: Sequence[Scene],
        classes: Sequence[str | int],
        options: LabelOptions,
        mosaics_of: MosaicsOf,
        point_size: float | None = None,
        class_map: Mapping | None = None,
    ) -> None:
        self._name = ', '.join(public_name(pattern.path) for pattern in patterns)
        if not classes or isinstance(classes, str):
            raise ValueError(
                f'ann_file={self._name!r} needs a tuple of class names, not {classes!r}: '
                "give metainfo=dict(classes=('tree',))"
            )
        self._named, self._point_size = {pattern.path for pattern in patterns}, point_size
        self._classes = Classes(classes, class_map)
        self._options = options._replace(
            need_field=len(classes) > 1 or bool(class_map),
            classes=self._classes.names,
            mapped=self._classes.mapped,
        )
        # The scenes of each label file, and the files of each scene.
        self.files = label_files(patterns, [scene.path for scene in scenes], self._options)
        self.paths: dict[str, list[str]] = defaultdict(list)
        for path, scene_paths in self.files.items():
            for scene_path in scene_paths:
                self.paths[scene_path].append(path)
        self._origins = Origins(scenes, self.files, mosaics_of)
        self._open_files: dict[str, LabelFile] = {}
        # Which of a file's labels have met no scene yet.
        self._unplaced: dict[str, np.ndarray] = {}
        self._centred: dict[str, np.ndarray] = {}  # Which have their centre in a scene.
        self._numbers = {path: number for number, path in enumerate(sorted(self.files))}
        self._warnings: list[str] = []
        self._missing: list[str] = []
        self._counts: Counter = Counter()
        self._visits: Counter = Counter()  # The scenes that each file has labelled so far.
        self._other_names: Counter = Counter()
        self._spellings: set[str] = set()  # The names that labels have.
        self._misplaced: dict[str, str] = {}
        self._placed: set[str] = set()
        self.labelled: set[str] = set()
        self._read_early: dict[str, Objects] = {}
        self.hidden = 0  # The labels that a surface shows another file's picture over.

    def is_labelled(self, scene: Scene) -> bool:
        """Whether any label file is for the scene, if only to say that it has no object."""
        self._read_early[scene.path] = self.objects(scene)
        return scene.path in self.labelled

    def objects(self, scene: Scene) -> Objects:
        if scene.path in self._read_early:
            return self._read_early.pop(scene.path)
        files = list(filter(None, map(self._open, self.paths[scene.path])))
        if any(scene.path not in file.unlisted for file in files):
            self.labelled.add(scene.path)
        self._counts['unlabelled'] += not files
        for file in files:
            self._visits[file.path] += 1
            if self._visits[file.path] >= len(self.files[file.path]):
                del self._open_files[file.path]
        return Objects.joined([self._objects_of(file, scene) for file in files])

    def _objects_of(self, file: LabelFile, scene: Scene) -> Objects:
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
                    f'{public_name(file.path)} has point labels: set point_size to the side, in '
                    'pixels, of the box to put around each'
                )
            boxes[points] += np.array([-0.5, -0.5, 0.5, 0.5]) * self._point_size
            outlines[points] = None

        grid = scene.grid
        inside = ((boxes[:, :2] < (grid.width, grid.height)) & (boxes[:, 2:] > 0)).all(axis=1)
        if inside.any():
            self._placed.add(file.path)
        elif len(file.labels.crowd) and file.path not in self._misplaced:
            self._misplaced[file.path] = (
                f'{public_name(file.path)}: none of its {len(file.labels.crowd)} labels falls in '
                f'any scene (labels are {file.whereabouts()}; {file_name(scene.path).name} is '
                f'{whereabouts(footprint(grid), grid.crs)}); {file.remedy}'
            )
        if near.origins is not None:
            inside &= self._origins.fit(file, near.origins, boxes, scene)
        keep = inside & (labels >= 0)
        if near.names is not None and '' not in self._classes.mapped:
            self._refuse_blanks(file, boxes[inside & (near.names == '')], scene)
        assert near.rows is not None
        self._unplaced[file.path][near.rows[keep]] = False
        middles = centres(boxes)
        is_centred = ((middles >= 0) & (middles <= (grid.width, grid.height))).all(axis=1)
        self._centred[file.path][near.rows[keep & is_centred]] = True
        self._counts['sightings'] += int(keep.sum())
        areas = np.full(len(keep), np.nan) if near.areas is None else near.areas
        is_shared = isinstance(file, VectorFile) and len(self.files[file.path]) > 1
        at_edge = (abs(boxes - (0, 0, grid.width, grid.height)) <= _EDGE).any(axis=1)
        clipped = at_edge & ~points & (not is_shared)
        ids = near.rows + np.full(len(keep), self._numbers[file.path] << 32)
        return Objects(boxes, outlines, labels, near.crowd, areas, clipped, ids).take(keep)

    def _refuse_blanks(self, file: LabelFile, boxes: np.ndarray, scene: Scene) -> None:
        if len(boxes):
            field = f' in {self._options.field!r}' if self._options.field else ''
            raise ValueError(
                f'{public_name(file.path)} has {len(boxes)} labels without a class{field}, such as '
                f'at column {boxes[0, 0]:.0f}, row {boxes[0, 1]:.0f} of {scene.name}, which would '
                'be background: fill that in, or give the dataset '
                f"class_map={{'': {self._classes.names[0]!r}}}"
            )

    def _open(self, path: str) -> LabelFile | None:
        if path in self._open_files:
            return self._open_files[path]
        # On a server this check costs a request, and a file for all scenes must exist anyway.
        if (path not in self._named or not is_url(path)) and not exists(path):
            self._missing.append(path)
            return None
        file = read_labels(path, self._options._replace(scenes=self.files[path]))
        self._open_files[path] = file
        if path not in self._unplaced:
            self._counts.update(
                file.flaws, labels=len(file.labels.crowd), unlisted=len(file.unlisted)
            )
            self._warnings += file.warnings
            self._unplaced[path] = wanted = np.ones(len(file.labels.crowd), bool)
            self._centred[path] = ~wanted
            if file.labels.names is not None:
                wanted[:] = [self._classes.number(name) >= 0 for name in file.labels.names]
                self._spellings.update(map(spelling, set(file.labels.names)))
                self._other_names.update(file.labels.names[~wanted].tolist())
        return file

    def conclude(self) -> tuple[str, list[str]]:
        """A line for the log, and warnings. Raises if no object was found at all."""
        counts, others = self._counts, sum(self._other_names.values())
        other_names = [name for name, _ in self._other_names.most_common(20)]
        misplaced = [text for path, text in self._misplaced.items() if path not in self._placed]
        if not self._unplaced:
            hint = ', or leave it out for no labels' if option('ann_file') == 'ann_file' else ''
            raise FileNotFoundError(
                f'no label file matches {option("ann_file")}={self._name!r} (looked for '
                f'{public_name(absolute([*self._missing, self._name][0]))}): give one file or a '
                f"pattern such as 'labels/{{stem}}.json'{hint}"
            )
        if not counts['sightings']:
            if others and (others == counts['labels'] or not misplaced):
                raise ValueError(
                    f'{self._name}: the class names in the scenes, {other_names}, match none of '
                    f'classes={self._classes.names}: correct those or '
                    f'{option("label_field")}, or give a class_map'
                )
            if misplaced:
                raise ValueError(misplaced[0])
            raise ValueError(
                f'{self._name} holds no point or polygon ({counts["unusable"]} empty or other '
                f'geometries, {counts["orphaned"]} labels of images that it does not list): give'
                f' a file with labels, or leave {option("ann_file")} out'
            )
        outside = sum(int(unplaced.sum()) for unplaced in self._unplaced.values())
        unlabelled = f'{counts["unlabelled"]} scenes without a label file'
        if counts['unlisted']:
            unlabelled += f' and {counts["unlisted"]} that their label file does not list'
        # A label that several scenes show is one object.
        objects = sum(int(centred.sum()) for centred in self._centred.values())
        rest = counts['labels'] - others - outside - objects
        line = (
            f'{objects} objects{f" and the edges of {rest} more" * bool(rest)}; {unlabelled}; '
            f'left out {others} labels of other classes{f" {other_names}" if others else ""} and '
            f'{counts["unusable"]} empty or unusable geometries; '
            f'repaired {counts["repaired"]} invalid ones; {outside} labels lie outside every scene'
        )
        warning = f'{len(misplaced)} label files miss their scenes, such as '
        warnings = [warning + text for text in misplaced[:1]] + self._warnings[:1]
        unused = [name for name in self._classes.mapped if spelling(name) not in self._spellings]
        if others and unused:
            warnings.append(
                f'class_map has {unused}, which no label is called, and the labels of '
                f'{other_names} are left out: check the spelling'
            )
        if self.hidden:
            line += f"; ignored {self.hidden} labels that another file's picture hides"
        if idle := [path for path, scenes in self.files.items() if not scenes]:
            line += f'; {len(idle)} label files are for no scene, such as {public_name(idle[0])}'
        if counts['orphaned']:
            warnings.append(
                f'{self._name}: left out {counts["orphaned"]} labels whose image_id is not among '
                "the file's images"
            )
        return line, warnings


def spelling(name: str) -> str:
    """Normalises a name's case, spacing, final full stop and encoding of accents."""
    return ' '.join(unicodedata.normalize('NFKC', name).casefold().split()).rstrip('.')


class Classes:
    """``class_map`` takes a label's name to one of ``names``, or to None to leave the label out."""

    def __init__(self, names: Sequence[str | int], class_map: Mapping | None = None) -> None:
        self.names = list(map(str, names))
        self._exact = {name: number for number, name in enumerate(self.names)}
        self._by_spelling = {spelling(name): number for name, number in self._exact.items()}
        mapped = {}
        for name, target in (class_map or {}).items():
            number = OTHER if target is None else self.number(class_name(target))
            if number == OTHER and target is not None:
                raise ValueError(
                    f'class_map takes {name!r} to {target!r}, which is not among '
                    f'classes={self.names}: add it there, or write None to leave {name!r} out'
                )
            mapped[class_name(name)] = number
        self.mapped = list(mapped)
        self._exact |= mapped
        self._by_spelling |= {spelling(name): number for name, number in mapped.items()}

    def number(self, name: str) -> int:
        exact = self._exact.get(name)
        return self._by_spelling.get(spelling(name), OTHER) if exact is None else exact
