"""One run of ``predict``: it surveys the scenes, runs the model on their tiles, and makes a map."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial

from mmengine.config import Config
from mmengine.registry import DATASETS

from mmext.adapter.input_files import files_of
from mmext.adapter.pictures import check_picture, keep_out_of
from mmext.compat.classes import loaded_classes
from mmext.core.log import get_logger
from mmext.geo.io.find_scenes import SUFFIXES, find_scenes
from mmext.geo.io.surface import is_remote
from mmext.geo.labels.raster_matching import without_labels
from mmext.geo.writers.output import (
    check_writable,
    mark_unedited,
    naming_a_full_disk,
    spare,
    spare_edited,
)

from .backlog import END_OF_SCENE, Backlog
from .map_maker import Draft, MapMaker
from .merger import Merger
from .replicas import Replicas
from .request import OnProgress, PredictOutcome, PredictRequest
from .survey import SceneSurvey, Skipped, aoi_of
from .task_loops import help_out, lead
from .task_queue import Helper, JobSettings, Leader
from .tasks import Journal, PlannedScene, Task, digest, tasks_of
from .tile_source import loader_options
from .trained_model import TrainedModel


def parts_for(config: Config) -> tuple[type[TrainedModel], type[MapMaker]]:
    """The test dataset says what kind of model it is. Only that kind's toolbox is imported."""
    name = kind = loader_options(config)[1].get('type')
    if isinstance(name, str):
        with DATASETS.switch_scope_and_registry(config.get('default_scope') or 'mmdet') as registry:
            kind = DATASETS.get(name) or registry.get(name)
    bases = kind.__mro__ if isinstance(kind, type) else ()
    if set(bases) & set(loaded_classes('mmext.det.dataset.CachedRasterDataset')):
        from .object_map import Detector, ObjectMap

        return Detector, ObjectMap
    if set(bases) & set(loaded_classes('mmext.seg.seg_dataset.CachedRasterSegDataset')):
        from .cover_map import CoverMap, Segmenter

        return Segmenter, CoverMap
    raise ValueError(
        f"the config's test_dataloader has the dataset {name!r}: predicting needs a "
        'CachedRasterDataset or a CachedRasterSegDataset there, to say how scenes are cut into tiles'
    )


def _scene_paths(request: PredictRequest, model: TrainedModel, keep_missing: bool) -> list[str]:
    paths = find_scenes(request.scenes, bands=model.tiles.example.bands, keep_missing=keep_missing)
    return without_labels(paths, model.tiles.labels)


def assist(request: PredictRequest, helper: Helper, sharers: int) -> None:
    # The leader goes first, so that a mistake in the request is reported once.
    if job_settings := helper.job_settings():
        model = parts_for(request.config)[0](request)
        paths = _scene_paths(request, model, request.skip_bad)
        help_out(helper, job_settings, model, paths, sharers)


class Predictor:
    """It checks the request before any tile is run, so that a mistake does not show after hours."""

    def __init__(self, request: PredictRequest, progress: OnProgress) -> None:
        self._request, self._progress = request, progress
        model_type, maker_type = parts_for(request.config)
        self._maker = maker_type(request)
        check_writable(request.output)
        if request.picture:
            check_picture(request.picture)
            check_writable(request.picture)
        self._model = model = model_type(request)
        self._paths = _scene_paths(request, model, request.skip_bad)
        self._skipped = Skipped(self._paths, request.skip_bad)
        if request.picture:
            keep_out_of(partial(_scene_paths, request, model, True), request.picture)
        self._survey = SceneSurvey(request, self._paths, model, self._skipped, progress)

    def complete(self, leader: Leader | None = None, sharers: int = 1) -> PredictOutcome:
        output = self._request.output
        listing = output.with_name(f'{output.name}.skipped.txt')
        journal, is_complete = Journal(output), False
        try:
            with naming_a_full_disk(output):
                journal.begin(self._model.settings, self._request.resume)
                draft = self._draft(self._plan(journal), journal, leader, sharers)
                self._spare_edited(journal)  # The run may have taken hours.
                self._maker.put_in_place(draft)
                mark_unedited(self._outputs)
                if picture := self._request.picture:
                    self._progress('Drawing', 0, None)
                    self._maker.draw(picture, journal.scratch)
            self._skipped.write(listing)
            is_complete = not self._skipped.reasons
        finally:
            journal.close(is_needed=not is_complete)
        return PredictOutcome(draft.size, draft.summary, len(self._skipped.reasons), listing)

    def _plan(self, journal: Journal) -> list[PlannedScene]:
        maker, request, tiles = self._maker, self._request, self._model.tiles
        joins = journal.crosses_files and not maker.is_by_file and len(self._paths) > 1
        planned = self._survey.plan(joins and tiles.may_join(), maker.misfits)

        def inputs() -> Iterator[str]:
            yield from (path for scene, *_ in planned if scene.parts for path in scene.parts.paths)
            yield from files_of(request.config, self._paths, aoi_of(request, tiles))
            if request.model_file:
                yield from files_of(request.model_file.whole_config)

        spare(filter(None, [request.output, request.picture]), inputs())
        outputs = maker.expect(planned, self._model)
        spare(set(outputs) - {request.output}, inputs())
        self._outputs = outputs
        self._spare_edited(journal)
        if outputs[0].suffix.lower() in SUFFIXES:
            keep_out_of(partial(_scene_paths, request, self._model, True), outputs[0])
        return planned

    def _spare_edited(self, journal: Journal) -> None:
        """An exported model does not know its label files, so any other file may be one."""
        request = self._request
        spare_edited(self._outputs, bool(request.model_file), request.resume and journal.can_resume)

    def _tasks(self, *scenes: PlannedScene) -> Iterator[Task]:
        tiles, run = self._model.tiles, digest(self._model.settings)
        for planned in scenes:
            tiling = tiles.tiling(planned.scene)
            yield from tasks_of(planned, tiling, tiles.batch_size, run, tiles.stretches_as_one)

    def _draft(
        self, planned: list[PlannedScene], journal: Journal, leader: Leader | None, sharers: int
    ) -> Draft:
        backlog = Backlog(journal, self._tasks, planned, self._request.resume)
        self._log_earlier_work(backlog.kept, backlog.total, journal)

        def merge(results: Iterator[bytes]) -> Draft:
            scenes = ((n, iter(results.__next__, END_OF_SCENE)) for n in range(len(planned)))
            return self._maker.write(journal.scratch, scenes)

        with closing(Merger(merge, backlog.in_order(self._skipped))) as merger:
            self._run_tiles(planned, backlog, merger, leader, sharers)
            for _ in merger.drain():
                self._progress('Merging', backlog.passed_on, backlog.total)
            self._progress('Writing', 0, None)
            return merger.draft()

    def _run_tiles(
        self,
        planned: list[PlannedScene],
        backlog: Backlog,
        merger: Merger,
        leader: Leader | None,
        sharers: int,
    ) -> None:
        """Puts the result of every task in the journal."""
        if backlog.done:
            self._progress('Tiles', backlog.done, backlog.total)
        journal, model = backlog.journal, self._model
        scenes = {one.number: one.scene for one in planned}
        recipes = {one.number: one.recipe for one in planned}
        cache_size = model.tiles.cache_size(list(scenes.values()), model.on_cpu)
        model.tiles.open_cache(cache_size)
        channels = planned[0].scene.channels
        if leader:
            facts = len(self._paths), cache_size, channels, list(recipes.values())
            leader.publish(JobSettings(model.settings, *facts))
        reads_remotely = any(map(is_remote, scenes.values()))
        with closing(Replicas(model, sharers, channels, reads_remotely)) as replicas:
            try:
                for ended in lead(backlog.to_do(), scenes, replicas, leader):
                    for task, result in ended:
                        backlog.put(task, result)
                        for piece, error in result.faults:
                            self._skipped.add(recipes[task.number].kept[piece], OSError(error))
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
        elif journal.can_resume and not self._request.resume:
            count = f'{kept:,} of the {total:,} ' * bool(kept)
            logger.warning(
                f'{journal.folder} has {count}tiles from an earlier run, which are now done again. '
                'To keep them, stop this and add --resume.'
            )
