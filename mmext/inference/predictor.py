"""One run of ``predict``: it surveys the scenes, detects in their tiles, merges, and writes."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from mmext.adapter.pictures import check_picture, keep_out_of
from mmext.compat.datasets import leaf_configs
from mmext.compat.runners import MODES
from mmext.core.log import get_logger
from mmext.evaluation.threshold import LEAST_LEARNED
from mmext.geo.io.find_scenes import find_scenes
from mmext.geo.io.scene_names import is_url
from mmext.geo.labels.label_paths import expanded, label_patterns
from mmext.geo.stitching.features import Features, features
from mmext.geo.stitching.mosaics import mosaics
from mmext.geo.stitching.object_store import ObjectStore, Part, SceneObjects
from mmext.geo.stitching.seams import Borders
from mmext.geo.stitching.tile_results import TileResults, merge_in_bands
from mmext.geo.writers.output import Draft, Output, check_writable, naming_a_full_disk, spare

from .backlog import END_OF_SCENE, Backlog
from .detector import Detector
from .map_picture import draw_map
from .merger import Merger
from .replicas import Replicas
from .request import OnProgress, PredictOutcome, PredictRequest
from .survey import Skipped, aoi_of, survey
from .task_loops import help_out, lead
from .task_queue import Helper, JobSettings, Leader
from .tasks import Journal, PlannedScene, Task, connect, digest, tasks_of


def _detector_and_paths(request: PredictRequest) -> tuple[Detector, list[str]]:
    detector = Detector(request.config, request.checkpoint, request.score_thr, request.boxes_only)
    bands = detector.tiles.example.bands
    return detector, find_scenes(request.scenes, bands=bands, keep_missing=request.skip_bad)


def assist(request: PredictRequest, helper: Helper, sharers: int) -> None:
    # The leader goes first, so that a mistake in the request is reported once.
    if job_settings := helper.job_settings():
        help_out(helper, job_settings, *_detector_and_paths(request), sharers)


class Predictor:
    """The constructor checks the request, so that a mistake shows now and not after hours."""

    def __init__(self, request: PredictRequest, progress: OnProgress) -> None:
        self._request, self._progress = request, progress
        self._output = Output(request.output, request.format, request.points)
        if request.picture:
            check_picture(request.picture)
            check_writable(request.picture)
        self._detector, paths = _detector_and_paths(request)
        self._scene_count, self._skipped = len(paths), Skipped(paths, request.skip_bad)
        if request.picture:
            bands = self._detector.tiles.example.bands
            find = partial(find_scenes, request.scenes, bands=bands, keep_missing=True)
            keep_out_of(find, request.picture)
        self._planned = self._without_misfits(
            survey(request, paths, self._detector, self._skipped, progress)
        )
        self._scenes = [planned.scene for planned in self._planned]
        for path in filter(None, (request.output, request.picture)):
            spare(path, self._inputs(paths))
        self._output.expect(self._scenes, self._detector.classes, self._detector.tiles.ann_file)
        if kept := self._detector.kept_threshold:
            get_logger().info(
                f'Keeping scores of {kept.score_thr:g} or more, as in the validation at step '
                f'{kept.step}'
            )
        if (last := self._detector.validated) and last.f1 is not None and last.f1 < LEAST_LEARNED:
            get_logger().warning(
                f'The model has learned next to nothing: its F1 in validation was {last.f1:.3f}. '
                'Expect a map of that quality.'
            )

    def _without_misfits(self, surveyed: list[PlannedScene]) -> list[PlannedScene]:
        misfits = self._output.misfits([planned.scene for planned in surveyed])
        for planned in (planned for planned in surveyed if planned.scene in misfits):
            self._skipped.add(planned.number, misfits[planned.scene])
        if len(misfits) == len(surveyed):
            raise self._skipped.all_of_them()
        return [planned for planned in surveyed if planned.scene not in misfits]

    def _inputs(self, paths: list[str]) -> Iterator[str]:
        """The files that no output may overwrite: the scenes, their labels and their aois."""
        yield from paths
        yield from (path for scene in self._scenes if scene.parts for path in scene.parts.paths)
        patterns = {aoi_of(self._request, self._detector.tiles)}
        for loader in (self._request.config.get(f'{mode}_dataloader') or {} for mode in MODES):
            for options in leaf_configs(loader.get('dataset', {})):
                for key in ('ann_file', 'aoi'):
                    patterns.update(label_patterns(options.get('data_root'), options.get(key)))
        for name in {pattern.for_scene(path) for pattern in patterns if pattern for path in paths}:
            yield from expanded(name)

    def complete(self, leader: Leader | None = None, sharers: int = 1) -> PredictOutcome:
        output = self._request.output
        listing = output.with_name(f'{output.name}.skipped.txt')
        journal, is_complete = Journal(output), False
        try:
            with naming_a_full_disk(output):
                journal.begin(self._detector.settings, self._request.resume)
                draft = self._draft(journal, leader, sharers)
                self._output.put_in_place(draft)
                if picture := self._request.picture:
                    self._draw(picture, journal.scratch)
            self._skipped.write(listing)
            is_complete = not self._skipped.reasons
        finally:
            journal.close(is_needed=not is_complete)
        return PredictOutcome(draft.detections, len(self._skipped.reasons), listing)

    def _tasks(self, *scenes: PlannedScene) -> Iterator[Task]:
        tiles, run = self._detector.tiles, digest(self._detector.settings)
        for planned in scenes:
            yield from tasks_of(planned, tiles.tiling(planned.scene), tiles.batch_size, run)

    def _draft(self, journal: Journal, leader: Leader | None, sharers: int) -> Draft:
        backlog = Backlog(journal, self._tasks, self._planned, self._request.resume)
        self._log_earlier_work(backlog.kept, backlog.total, journal)
        merge = partial(self._merge_and_write, journal.scratch)
        with closing(Merger(merge, backlog.in_order(self._skipped))) as merger:
            self._detect(backlog, merger, leader, sharers)
            for _ in merger.drain():
                self._progress('Merging', backlog.passed_on, backlog.total)
            self._progress('Writing', 0, None)
            return merger.draft()

    def _detect(
        self, backlog: Backlog, merger: Merger, leader: Leader | None, sharers: int
    ) -> None:
        """Puts the result of every task in the journal."""
        if backlog.done:
            self._progress('Tiles', backlog.done, backlog.total)
        journal = backlog.journal
        detector, cache_size = self._detector, self._detector.tiles.cache_size(self._scenes)
        detector.tiles.open_cache(cache_size)
        channels = self._scenes[0].channels
        if leader:
            leader.publish(JobSettings(detector.settings, self._scene_count, cache_size, channels))
        scenes = {planned.number: planned.scene for planned in self._planned}
        is_remote = any(is_url(scene.path) for scene in self._scenes)
        with closing(Replicas(detector, sharers, channels, is_remote)) as replicas:
            try:
                for ended in lead(backlog.to_do(), scenes, replicas, leader):
                    for task, result in ended:
                        backlog.put(task, result)
                        if result.faults:
                            self._skipped.add(task.number, OSError(result.faults[0]))
                        self._progress('Tiles', backlog.done, backlog.total)
                    journal.commit()
                    merger.feed()
            except BaseException:
                with suppress(sqlite3.Error):
                    journal.commit(at_once=True)
                raise
            journal.commit(at_once=True)

    def _log_earlier_work(self, kept: int, total: int, journal: Journal) -> None:
        logger = get_logger()
        if kept and self._request.resume:
            logger.info(f'Resuming with {kept:,} of {total:,} tiles done')
        elif kept:
            logger.warning(
                f'{journal.folder} has {kept:,} of the {total:,} tiles from an earlier run, which '
                'are now done again. To keep them, stop this and add --resume.'
            )

    def _borders(self) -> Borders | None:
        if self._request.separate or self._output.is_by_scene:
            return None
        numbers = None if self._request.merge_dates else mosaics(self._scenes)
        return Borders([scene.grid for scene in self._scenes], numbers)

    def _merge_and_write(self, scratch: Path, results: Iterator[bytes]) -> Draft:
        """The merger's work. The writer draws each result through the merge as it needs it."""
        arriving = self._bands(results)
        with self._object_store(scratch, self._borders()) as store:
            return self._output.write(lambda: self._features(store.objects(arriving)), scratch)

    def _bands(self, results: Iterator[bytes]) -> Iterator[tuple[int, SceneObjects]]:
        for number, scene in enumerate(self._scenes):
            own = map(TileResults.from_bytes, iter(results.__next__, END_OF_SCENE))
            tiling = self._detector.tiles.tiling(scene)
            for band in merge_in_bands(own, tiling, self._detector.score_thr):
                yield number, band

    @contextmanager
    def _object_store(self, scratch: Path, borders: Borders | None) -> Iterator[ObjectStore]:
        with closing(connect(scratch / 'objects.sqlite')) as file:
            yield ObjectStore(file, borders, self._detector.score_thr)
            if self._request.picture:
                file.commit()

    def _features(self, objects: Iterator[list[Part]]) -> Iterator[Features]:
        return features(objects, self._scenes, [planned.area for planned in self._planned])

    def _draw(self, picture: Path, scratch: Path) -> None:
        self._progress('Drawing', 0, None)
        scenes, classes = self._scenes, self._detector.classes
        with self._object_store(scratch, None) as store:
            draw_map(lambda: self._features(store.objects()), scenes, classes, picture)
