"""Fits a run's model and hooks to its tiles before the first step, under any Runner."""

from collections.abc import Sequence
from itertools import islice, product

import numpy as np
from mmengine.runner import Runner

from mmext.adapter.transforms import check_pipeline, resizes_to_a_size
from mmext.compat.datasets import leaves, wrappers_and_leaves
from mmext.compat.heads import check_num_classes, class_lists
from mmext.compat.pipelines import refuse_to_drop_bands
from mmext.compat.runners import add_hook, built_datasets
from mmext.core.protocols import MeasuresBands, Samples
from mmext.geo.base_dataset import BaseTileDataset
from mmext.geo.io.encoding import refuse_mixed
from mmext.geo.stitching.mosaics import mosaic_ids
from mmext.geo.tiling.layout import shared_ground

from .ground_hook import GroundHook
from .imagery_hook import ImageryHook
from .tile_drawing import draw_tiles


def prepare_run(runner: Runner) -> None:
    trained: list[BaseTileDataset] = []
    for mode, dataset in built_datasets(runner).items():
        parts = list(leaves(dataset))
        if not (tiled := [part for part in parts if isinstance(part, BaseTileDataset)]):
            continue
        check_num_classes(runner.model, class_lists(parts))
        refuse_to_drop_bands(runner.model)
        if len(tiled) == len(parts):
            for wrapper in wrappers_and_leaves(dataset):
                check_pipeline(vars(wrapper).get('pipeline'))
        encodings = (pair for part in (*trained, *tiled) for pair in part.encodings.items())
        refuse_mixed(dict(encodings))
        add_hook(runner, GroundHook()).datasets[mode] = tiled
        if mode == 'train':
            trained = list(tiled)
            _measure_bands(runner, dataset)
        else:
            _refuse_leaks(trained if mode == 'val' else (), tiled)
            _prepare_scoring(tiled)
            for hook in runner.hooks:
                draw_tiles(hook, tiled)
        add_hook(runner, ImageryHook()).datasets[mode] = tiled


def refuse_rescaled_surfaces(runner: Runner) -> None:
    """A dataset keeps small files apart if its own pipeline resizes, but cannot see a wrapper's."""
    dataset = built_datasets(runner).get('train')
    for wrapper in () if dataset is None else wrappers_and_leaves(dataset):
        if not resizes_to_a_size(vars(wrapper).get('pipeline')):
            continue
        for part in leaves(wrapper):
            if not isinstance(part, BaseTileDataset) or part.states_mosaic:
                continue
            frames = np.vstack([reader.scene.pieces.frames for reader in part.readers])
            if (frames[:, 2:] - frames[:, :2] < part.tile_size).any():
                raise ValueError(
                    f'the pipeline of {type(wrapper).__name__} resizes tiles to a given size, and '
                    f'its dataset has joined files that are smaller than tile_size={part.tile_size}, '
                    'so training and validation could differ in scale: give all datasets '
                    'mosaic=False to cut each file by itself, or mosaic=True to join them'
                )


def _measure_bands(runner: Runner, dataset: Samples) -> None:
    # A checkpoint is loaded after this, so its normalisation overrides the measured one.
    for module in runner.model.modules():
        if isinstance(module, MeasuresBands):
            module.measure_once(dataset)


def _prepare_scoring(tiled: Sequence[BaseTileDataset]) -> None:
    mosaics = iter(mosaic_ids([reader.scene for part in tiled for reader in part.readers]))
    for place, part in enumerate(tiled):
        part.will_be_scored(place, list(islice(mosaics, len(part.readers))))


def _refuse_leaks(trained: Sequence[BaseTileDataset], scored: Sequence[BaseTileDataset]) -> None:
    """Two datasets whose splits differ, or of which only one has a split, may overlap."""
    for one, other in product(trained, scored):
        if not (one.split or other.split):
            continue
        parts = {part.split.part for part in (one, other) if part.split}
        are_halves = one.division == other.division and len(parts) == 2
        if not are_halves and (pair := shared_ground([*one.covered()], [*other.covered()])):
            raise ValueError(
                f'training on {pair[0].name} would see ground that is scored in '
                f'{pair[1].name}: give the datasets of train_dataloader and '
                'val_dataloader the same scenes, aoi and split, but for its part'
            )
