"""Makes mmdet's DetVisualizationHook draw tiles, and not their whole scenes."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import cv2
from mmdet.structures import DetDataSample
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.adapter.pictures import as_picture
from mmext.compat.classes import loaded_classes, mix_in
from mmext.geo.base_dataset import BaseTileDataset
from mmext.geo.cache.reader import SceneReader
from mmext.geo.io.scene_names import scene_stem
from mmext.geo.io.surface import file_showing


def draw_tiles(hook: Hook, datasets: Sequence[BaseTileDataset]) -> None:
    drawers = loaded_classes('mmdet.engine.hooks.DetVisualizationHook')
    if isinstance(hook, drawers) and vars(hook)['draw']:
        drawer = mix_in(hook, _DrawsTiles)
        new = {part.scene_id(reader): reader for part in datasets for reader in part.readers}
        drawer.scene_readers = {**drawer.scene_readers, **new}


class _DrawsTiles(Hook):
    """mmdet's hook reads ``img_path``, and would draw a tile's boxes on its whole scene."""

    scene_readers: Mapping[int, SceneReader] = {}

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict, outputs: Sequence[DetDataSample]
    ) -> None:
        if (runner.iter + batch_idx) % self.interval == 0:
            with self._as_files(outputs) as shown:
                super().after_val_iter(runner, batch_idx, data_batch, shown)

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict, outputs: Sequence[DetDataSample]
    ) -> None:
        with self._as_files(outputs) as shown:
            super().after_test_iter(runner, batch_idx, data_batch, shown)

    @contextmanager
    def _as_files(self, outputs: Sequence[DetDataSample]) -> Iterator[list[DetDataSample]]:
        with tempfile.TemporaryDirectory() as folder:
            shown = [sample.new() for sample in outputs]
            for sample in (sample for sample in shown if 'scene' in sample):
                reader, (col, row, *_) = self.scene_readers[sample.scene[0]], sample.window
                stem = scene_stem(file_showing(reader.scene, sample.window).path)
                path = os.path.join(folder, f'{stem}_{col}_{row}.png')
                cv2.imwrite(path, as_picture(reader.read(sample.window), reader))
                sample.set_metainfo(dict(img_path=path))
            yield shown
