"""Fits a run's model and hooks to its tiles before the first step, under any Runner."""

import os
import tempfile
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Protocol, runtime_checkable

import cv2
import numpy as np
from mmcv.transforms import Compose
from mmdet.structures import DetDataSample
from mmengine.hooks import Hook, RuntimeInfoHook
from mmengine.runner import Runner

from mmext.core.protocols import Samples
from mmext.upstream.classes import loaded_classes
from mmext.upstream.datasets import leaves, wrappers_and_leaves
from mmext.upstream.heads import class_count_problem
from mmext.upstream.patches import Patches, process_patches
from mmext.upstream.runners import built_loops

from .cache.reader import SceneReader
from .pipeline_checks import check_pipeline
from .scenes.names import file_name
from .transforms import RescaleBands


@runtime_checkable
class ReadsScenes(Protocol):
    readers: Sequence[SceneReader]

    def will_be_scored(self, place: int) -> None: ...

    def scene_id(self, reader: SceneReader) -> int: ...


@cache
def check_every_run() -> None:
    """A dataset is given no Runner, so this patches a hook that every Runner has."""
    process_patches.wrap(RuntimeInfoHook, 'before_run', _before_run)


def _before_run(before_run: Callable, hook: RuntimeInfoHook, runner: Runner) -> None:
    before_run(hook, runner)
    for mode, loop in built_loops(runner).items():
        dataset = getattr(loop.dataloader, 'dataset', None)
        if not isinstance(dataset, Samples):
            continue
        parts = list(leaves(dataset))
        if not (tiled := [part for part in parts if isinstance(part, ReadsScenes)]):
            continue
        if problem := class_count_problem(runner.model, parts):
            raise ValueError(problem.message)
        for place, part in enumerate(tiled if mode != 'train' else ()):
            part.will_be_scored(place)
        if len(tiled) == len(parts):
            for wrapper in wrappers_and_leaves(dataset):
                check_pipeline(vars(wrapper).get('pipeline'))
        for other in runner.hooks:
            if mode != 'train':
                _draw_tiles(other, f'after_{mode}_iter', tiled)
            elif isinstance(other, loaded_classes('mmdet.engine.hooks.PipelineSwitchHook')):
                check_pipeline(
                    Compose(vars(other)['switch_pipeline']), "PipelineSwitchHook's switch_pipeline"
                )


def _draw_tiles(hook: Hook, event: str, datasets: Sequence[ReadsScenes]) -> None:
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
            path = os.path.join(folder, f'{file_name(reader.scene.path).stem}_{col}_{row}.png')
            cv2.imwrite(path, _picture(reader, sample))
            sample.set_metainfo(dict(img_path=path))
        draw(runner, batch_idx=batch_idx, data_batch=data_batch, outputs=shown)


def _picture(reader: SceneReader, sample: DetDataSample) -> np.ndarray:
    """The first three channels as B, G, R, or the first as grey."""
    pixels = reader.read(sample.window)
    if pixels.dtype != np.uint8:
        pixels = RescaleBands()(dict(img=pixels, reader=reader))['img']
    return np.ascontiguousarray(pixels[..., : 3 if pixels.shape[2] >= 3 else 1])
