"""Makes a map of a detector's results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import shapely

from mmext.core.log import get_logger
from mmext.evaluation.threshold import LEAST_LEARNED
from mmext.geo.io.scene import Scene
from mmext.geo.stitching.features import Features, as_footprints, features, shapes_of
from mmext.geo.stitching.footprints import Footprints
from mmext.geo.stitching.mosaics import mosaics
from mmext.geo.stitching.object_store import ObjectStore, SceneObjects
from mmext.geo.stitching.seams import Borders
from mmext.geo.stitching.tile_results import TileResults, merge_in_bands
from mmext.geo.targets.rotation import fitted_rectangles
from mmext.geo.writers.geotiff import SUFFIXES
from mmext.geo.writers.output import Output
from mmext.geo.writers.table import DETECTIONS, ROTATED

from .detector import Detector
from .map_maker import Draft, MapMaker, SceneResults
from .map_picture import draw_objects
from .request import PredictRequest
from .tasks import PlannedScene, connect
from .tile_source import loader_options


class ObjectMap(MapMaker[Detector]):
    def __init__(self, request: PredictRequest) -> None:
        super().__init__(request)
        if request.output.suffix.lower() in SUFFIXES:
            raise ValueError(
                f'{request.output} would be a map of pixels, but the model is a detector: write '
                f'its objects to {request.output.with_suffix(".gpkg")}, or train a model with '
                '`mmext init --task segment`'
            )
        is_rotated = loader_options(request.config)[1].get('box_type') == 'rotated'
        schema = ROTATED if is_rotated and not request.boxes_only else DETECTIONS
        self._output = Output(request.output, request.format, request.points, schema)
        self.is_by_file |= self._output.is_by_scene

    def misfits(self, files: Sequence[Scene]) -> dict[Scene, ValueError]:
        return self._output.misfits(files)

    def expect(self, planned: Sequence[PlannedScene], model: Detector) -> list[Path]:
        self._scenes, self._areas = [p.scene for p in planned], [p.area for p in planned]
        self._detector = model
        self._output.expect(self._scenes, model.classes, model.tiles.ann_file)
        if kept := model.kept_threshold:
            get_logger().info(
                f'Keeping scores of {kept.score_thr:g} or more, as in the validation at step '
                f'{kept.step}'
            )
        if (last := model.validated) and last.f1 is not None and last.f1 < LEAST_LEARNED:
            get_logger().warning(
                f'The model has learned next to nothing: its F1 in validation was {last.f1:.3f}. '
                'Expect a map of that quality.'
            )
        return [self._request.output]

    def write(self, scratch: Path, results: SceneResults) -> Draft:
        """The writer draws each result through the merge as it needs it."""
        with self._features(scratch, self._borders(), self._bands(results)) as found:
            path, count = self._output.write(found, scratch)
        return Draft([path], count, f'Wrote {count} detections to {self._request.output}')

    def put_in_place(self, draft: Draft) -> None:
        self._output.put_in_place(draft.paths[0])

    def draw(self, picture: Path, scratch: Path) -> None:
        with self._features(scratch, None) as found:
            draw_objects(found, self._scenes, self._detector.classes, picture)

    def _borders(self) -> Borders | None:
        if self.is_by_file:
            return None
        numbers = None if self._request.merge_dates else mosaics(self._scenes)
        return Borders([scene.grid for scene in self._scenes], numbers)

    def _bands(self, results: SceneResults) -> Iterator[tuple[int, SceneObjects]]:
        for number, stored in results:
            tiling = self._detector.tiles.tiling(self._scenes[number])
            own = map(TileResults.from_bytes, stored)
            for band in merge_in_bands(own, tiling, self._detector.score_thr):
                yield number, band

    @contextmanager
    def _features(
        self,
        scratch: Path,
        borders: Borders | None,
        arriving: Iterable[tuple[int, SceneObjects]] = (),
    ) -> Iterator[Callable[[], Iterator[Features]]]:
        """What gives the features, and may be called again. They stay in ``scratch``."""

        def found() -> Iterator[Features]:
            batches = shapes_of(store.objects(arriving), self._scenes, self._areas)
            if self._detector.is_rotated:
                around = shapely.envelope if self._request.boxes_only else fitted_rectangles
                batches = (batch._replace(shapes=around(batch.shapes)) for batch in batches)
            elif not self._output.is_by_scene:  # COCO's results are the model's own masks.
                batches = as_footprints(batches, Footprints(file, borders))
            return features(batches, self._scenes)

        with closing(connect(scratch / 'objects.sqlite')) as file:
            store = ObjectStore(file, borders, self._detector.score_thr)
            yield found
            if self._request.picture:
                file.commit()
