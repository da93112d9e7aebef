"""The file that ``mmext export`` writes, which a checkpoint or a work folder can stand in for."""

import os
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from mmengine.config import Config

from mmext.adapter.ground_hook import TrainedGround
from mmext.adapter.trained_imagery import TrainedImagery
from mmext.compat.datasets import leaf_configs
from mmext.compat.inert_loading import as_plain, plain_weights, read_inertly
from mmext.core.atomic_write import atomic_write
from mmext.core.errors import check_format
from mmext.core.nested import dicts_in
from mmext.engine.checkpoint.work_folder import checkpoint_of, local_copy
from mmext.evaluation.threshold import Threshold

from .model_config import for_predicting, literal_config, refuse_foreign_code

_KEY, _VERSION = 'mmext_model', 1
_OF_CLASSES = ('classes', 'palette', 'values')


@dataclass
class ModelFile:
    """docs/records.md has the format. Nothing in it names a path."""

    path: str
    values: dict  # Those of a config, as far as predicting needs them.
    weights: OrderedDict[str, torch.Tensor]
    meta: dict  # A checkpoint's classes, threshold, imagery and ground.
    split: dict | None  # For training on.
    max_distance: float | None
    whole_config: dict = field(default_factory=dict)  # Of a checkpoint. It is never written.

    @classmethod
    def open(cls, given: str | os.PathLike) -> 'ModelFile':
        """Runs no code from the file, whichever kind it is or claims to be."""
        with local_copy(path := checkpoint_of(os.fspath(given))) as file:
            content = read_inertly(file)
        try:
            return cls.of(path, content)  # type: ignore[arg-type]
        except (AttributeError, KeyError, SyntaxError, TypeError) as error:
            raise ValueError(
                f'{path} is neither from `mmext export` nor a checkpoint with its config and '
                f'classes ({error!r}): give a config too, as in `mmext predict CONFIG CHECKPOINT SCENE`'
            ) from error

    @classmethod
    def of(cls, path: str, content: Mapping) -> 'ModelFile':
        stored: dict = as_plain(content['meta'])  # type: ignore[assignment]
        if own := stored.get(_KEY):
            check_format(own['version'], _VERSION, path)
            config, split, distance = own['config'], own['split'], own['max_distance']
        else:
            config = literal_config(stored['cfg'])
            training = (config.get('train_dataloader') or {}).get('dataset') or {}
            split = leaf_configs(training)[0].get('split')
            distances = (part.get('max_distance') for part in dicts_in(config.get('val_evaluator')))
            distance = next(filter(None, distances), None)
        values, described = for_predicting(config, path), stored['dataset_meta']
        classes = dict(classes=tuple(described['classes']))
        classes |= {
            key: described[key]
            for key in _OF_CLASSES[1:]
            if isinstance(described.get(key), list | tuple)
        }
        kept = dict(meta=dict(dataset_meta=classes))
        if threshold := Threshold.of(dict(meta=stored)):
            threshold.put_into(kept)
        if imagery := TrainedImagery.of(stored):
            imagery.put_into(kept['meta'])
        TrainedGround.of(stored).without_paths().put_into(kept['meta'])
        # With an EMAHook, a checkpoint's state_dict has the averaged weights.
        weights = plain_weights(content['state_dict'])
        return cls(path, values, weights, kept['meta'], split, distance, {} if own else config)

    @property
    def dataset(self) -> dict:
        return self.values['test_dataloader']['dataset']

    @property
    def classes(self) -> list[str]:
        return list(map(str, self.meta['dataset_meta']['classes']))

    def config(self) -> Config:
        """Imports the toolboxes that it needs."""
        refuse_foreign_code(self.values, self.path)
        config = Config(self.values)
        config.test_dataloader.dataset.metainfo = self.meta['dataset_meta']
        return config

    def write(self, output: Path) -> None:
        own = dict(config=self.values, split=self.split, max_distance=self.max_distance)
        meta = {**self.meta, _KEY: dict(own, version=_VERSION)}
        # torch would put the name of a path into the archive, and none for an open file.
        with atomic_write(output) as partial, partial.open('wb') as file:
            torch.save(dict(meta=meta, state_dict=self.weights), file)
