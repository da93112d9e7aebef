"""Makes the visualization hooks of mmdet and mmseg draw tiles, and not their whole scenes."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import cv2
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement

from mmext.compat.classes import loaded_classes, mix_in
from mmext.geo.base_dataset import BaseTileDataset
from mmext.geo.cache.reader import SceneReader
from mmext.geo.io.scene_names import scene_stem
from mmext.geo.io.surface import file_showing

from .pictures import as_picture

_DRAWERS = 'mmdet.engine.hooks.DetVisualizationHook', 'mmseg.engine.SegVisualizationHook'


def draw_tiles(hook: Hook, datasets: Sequence[BaseTileDataset]) -> None:
    if isinstance(hook, loaded_classes(*_DRAWERS)) and vars(hook)['draw']:
        drawer = mix_in(hook, _DrawsTiles)
        new = {part.scene_id(reader): reader for part in datasets for reader in part.readers}
        drawer.scene_readers = {**drawer.scene_readers, **new}


class _DrawsTiles(Hook):
    """The stock hook reads ``img_path``, and would draw a tile's labels on its whole scene."""

    scene_readers: Mapping[int, SceneReader] = {}

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict, outputs: Sequence[BaseDataElement]
    ) -> None:
        # mmdet's hook counts from the run's step, and that of mmseg 1.2 from the first batch.
        if 0 in ((runner.iter + batch_idx) % self.interval, (batch_idx + 1) % self.interval):
            with self._as_files(outputs) as shown:
                super().after_val_iter(runner, batch_idx, data_batch, shown)

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict, outputs: Sequence[BaseDataElement]
    ) -> None:
        with self._as_files(outputs) as shown:
            super().after_test_iter(runner, batch_idx, data_batch, shown)

    @contextmanager
    def _as_files(self, outputs: Sequence[BaseDataElement]) -> Iterator[list[BaseDataElement]]:
        with tempfile.TemporaryDirectory() as folder:
            shown = [sample.new() for sample in outputs]
            for sample in (sample for sample in shown if 'scene' in sample):
                reader, (col, row, *_) = self.scene_readers[sample.scene[0]], sample.window
                stem = scene_stem(file_showing(reader.scene, sample.window).path)
                path = os.path.join(folder, f'{stem}_{col}_{row}.png')
                cv2.imwrite(path, as_picture(reader.read(sample.window), reader))
                sample.set_metainfo(dict(img_path=path))
            yield shown
