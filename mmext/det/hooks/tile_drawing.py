"""Has mmdet's DetVisualizationHook draw tiles, and not their whole scenes."""

import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np
from mmdet.structures import DetDataSample
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.compat.classes import loaded_classes
from mmext.compat.patches import Patches
from mmext.det.reads_scenes import ReadsScenes
from mmext.det.transforms import RescaleBands
from mmext.geo.cache.reader import SceneReader
from mmext.geo.io.scene_names import scene_stem


def draw_tiles(hook: Hook, event: str, datasets: Sequence[ReadsScenes]) -> None:
    drawers = loaded_classes('mmdet.engine.hooks.DetVisualizationHook')
    if isinstance(hook, drawers) and vars(hook)['draw'] and event not in vars(hook):
        readers = {part.scene_id(reader): reader for part in datasets for reader in part.readers}
        every = vars(hook)['interval'] if event == 'after_val_iter' else 1
        Patches().wrap(hook, event, partial(_with_tiles_as_files, readers, every))


def _with_tiles_as_files(
    readers: dict[int, SceneReader],
    every: int,
    draw: Callable,
    runner: Runner,
    batch_idx: int,
    data_batch: dict,
    outputs: Sequence[DetDataSample],
) -> None:
    """mmdet's hook reads ``img_path``, and would draw a tile's boxes on its whole scene."""
    if (runner.iter + batch_idx) % every:
        return
    with tempfile.TemporaryDirectory() as folder:
        shown = [sample.new() for sample in outputs]
        for sample in (sample for sample in shown if 'scene' in sample):
            reader, (col, row, *_) = readers[sample.scene[0]], sample.window
            path = os.path.join(folder, f'{scene_stem(reader.scene.path)}_{col}_{row}.png')
            cv2.imwrite(path, as_picture(reader.read(sample.window), reader))
            sample.set_metainfo(dict(img_path=path))
        draw(runner, batch_idx=batch_idx, data_batch=data_batch, outputs=shown)


def as_picture(pixels: np.ndarray, reader: SceneReader) -> np.ndarray:
    """The first three channels as B, G, R, or the first as grey."""
    if pixels.dtype != np.uint8:
        pixels = RescaleBands()(dict(img=pixels, reader=reader))['img']
    return np.ascontiguousarray(pixels[..., : 3 if pixels.shape[2] >= 3 else 1])
