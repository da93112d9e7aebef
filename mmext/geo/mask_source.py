"""Reads a dataset's label rasters or polygons as masks, and finds the ground that they label."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import shapely

from mmext.core.options import option
from mmext.core.protocols import DependsOn

from .class_masks import FileLabels, SceneMasks
from .io.geometry import NOWHERE, polygonal
from .io.scene import Scene
from .io.scene_names import FilePattern, public_name
from .labels.class_polygons import PolygonSource
from .labels.class_values import ClassValues
from .labels.label_file import LabelOptions
from .labels.raster_matching import is_label_raster, rasters_of
from .labels.raster_survey import RasterSurvey
from .labels.yolo import name_files
from .stitching.blending import NO_CLASS
from .stitching.mosaics import mosaics


class MaskOptions(NamedTuple):
    """A dataset's options. Without ``classes``, a mask has a raster's own values."""

    labels: Sequence[FilePattern]
    classes: Sequence[str | int] = ()
    values: Sequence[int | str] | None = None
    class_map: Mapping | None = None
    label_field: str | None = None
    label_crs: str | None = None
    label_layer: str | None = None
    ignored: int = NO_CLASS


class MaskSource:
    """``files`` are not surfaces, but ``masks`` reads the surfaces that are made of them too.

    Args:
        aoi: The surveyed area in each file's pixels.
    """

    def __init__(
        self,
        options: MaskOptions,
        files: Sequence[Scene],
        aoi: Sequence[shapely.Geometry] | None = None,
        will_open: DependsOn = lambda path: None,
    ) -> None:
        self._options, self._files, self._will_open = options, files, will_open
        self._aoi = aoi or [None] * len(files)
        self._types = [np.dtype(np.uint8), np.min_scalar_type(options.ignored)]
        self.warnings: list[str] = []
        names = ', '.join(public_name(pattern.path) for pattern in options.labels)
        kinds = {is_label_raster(pattern.path) for pattern in options.labels}
        if len(kinds) > 1:
            raise ValueError(f'{names} are rasters and polygons: give labels of one kind')
        labels, ground, self.summary = self._rasters(aoi) if any(kinds) else self._polygons()
        # The ground that has labels, in each file's pixels, and to within some 32 of them.
        self.ground = list(polygonal(shapely.intersection(ground, aoi))) if aoi else ground
        if all(area.is_empty for area in self.ground):
            raise ValueError(
                f'{names} has no label {"in the aoi" if aoi else "on the scenes"}, but only '
                f'pixels that are ignored: check {option("ann_file")} and class_map'
            )
        pairs = zip(files, labels, strict=True)
        self.unlabelled = {f.path: f.name for f, own in pairs if not (own.rasters or own.polygons)}
        if bare := list(self.unlabelled.values()):
            self.warnings.append(
                f'{len(bare)} scenes are left out, since no label file is for them, such as '
                f'{bare[0]}'
            )
        ignored = np.result_type(*self._types).type(options.ignored)
        self.arrays = SceneMasks.arrays(files, labels, ignored)
        self.masks = SceneMasks(self.arrays)

    def _rasters(
        self, aoi: Sequence[shapely.Geometry] | None
    ) -> tuple[list[FileLabels], list[shapely.Geometry], str]:
        patterns, classes, listed, class_map, _, crs, _, ignored = self._options
        values = ClassValues.checked(classes, listed, class_map, ignored)
        rasters = rasters_of(patterns, self._files, crs, self._will_open)
        distinct = {raster.name: raster for own in rasters for raster in own}
        for name, raster in distinct.items():
            values.check_nodata(raster.nodata, name)
            for path in raster.file.parts.paths if raster.file.parts else ():
                self._will_open(path)  # A VRT has its pixels elsewhere.
            if not values.classes:
                is_float = raster.file.dtype.kind == 'f' or raster.file.dtype.itemsize > 4
                self._types.append(np.dtype(np.int64) if is_float else raster.file.dtype)
        self._types += map(np.min_scalar_type, values.numbers.values())
        unlabelled = [value for value, number in values.numbers.items() if number == ignored]
        survey = RasterSurvey.of(self._files, rasters, aoi, unlabelled)
        for name, counts in survey.counts.items():
            values.check(sorted(counts), name)
        if not values.classes and survey.values == [0, ignored] and ignored not in values.numbers:
            raise ValueError(
                f'{next(iter(distinct))} has the values 0 and {ignored}, and a mask has {ignored} '
                f'where there is no label: give class_map={{{ignored}: 1}}'
            )
        rows = zip(self._files, self._aoi, rasters, strict=True)
        labels = [FileLabels(file.grid, area, own, values) for file, area, own in rows]
        summary = f'{len(distinct)} label rasters with {len(survey.values)} values'
        return labels, survey.ground, summary + ' in a sample' * (not survey.is_whole)

    def _polygons(self) -> tuple[list[FileLabels], list[shapely.Geometry], str]:
        patterns, classes, _, class_map, field, crs, layer, _ = self._options
        options = LabelOptions(field, False, crs, layer)
        source = PolygonSource(patterns, self._files, classes, options, mosaics, class_map)
        for path in source.files:
            for file in (path, *name_files(path)):
                self._will_open(str(file))
        rows = zip(self._files, self._aoi, strict=True)
        labels = [FileLabels(f.grid, area, polygons=source.polygons(f)) for f, area in rows]
        summary, self.warnings = source.conclude()
        ground = [own.polygons.ground(own.grid) if own.polygons else NOWHERE for own in labels]
        return labels, ground, summary
