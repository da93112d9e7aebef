"""Makes a map of a detector's results."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from mmext.core.log import get_logger
from mmext.evaluation.threshold import LEAST_LEARNED
from mmext.geo.io.scene import Scene
from mmext.geo.stitching.features import Features, features
from mmext.geo.stitching.mosaics import mosaics
from mmext.geo.stitching.object_store import ObjectStore, Part, SceneObjects
from mmext.geo.stitching.seams import Borders
from mmext.geo.stitching.tile_results import TileResults, merge_in_bands
from mmext.geo.writers.geotiff import SUFFIXES
from mmext.geo.writers.output import Output
from mmext.geo.writers.table import DETECTIONS

from .detector import Detector
from .map_maker import Draft, MapMaker, SceneResults
from .map_picture import draw_objects
from .request import PredictRequest
from .tasks import PlannedScene, connect


class ObjectMap(MapMaker[Detector]):
    def __init__(self, request: PredictRequest) -> None:
        super().__init__(request)
        if request.output.suffix.lower() in SUFFIXES:
            raise ValueError(
                f'{request.output} would be a map of pixels, but the model is a detector: write '
                f'its objects to {request.output.with_suffix(".gpkg")}, or train a model with '
                '`mmext init --task segment`'
            )
        self._output = Output(request.output, request.format, request.points, DETECTIONS)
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
        arriving = self._bands(results)
        with self._object_store(scratch, self._borders()) as store:
            path, count = self._output.write(
                lambda: self._features(store.objects(arriving)), scratch
            )
        return Draft([path], count, f'Wrote {count} detections to {self._request.output}')

    def put_in_place(self, draft: Draft) -> None:
        self._output.put_in_place(draft.paths[0])

    def draw(self, picture: Path, scratch: Path) -> None:
        scenes, classes = self._scenes, self._detector.classes
        with self._object_store(scratch, None) as store:
            draw_objects(lambda: self._features(store.objects()), scenes, classes, picture)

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
    def _object_store(self, scratch: Path, borders: Borders | None) -> Iterator[ObjectStore]:
        with closing(connect(scratch / 'objects.sqlite')) as file:
            yield ObjectStore(file, borders, self._detector.score_thr)
            if self._request.picture:
                file.commit()

    def _features(self, objects: Iterator[list[Part]]) -> Iterator[Features]:
        return features(objects, self._scenes, self._areas)
