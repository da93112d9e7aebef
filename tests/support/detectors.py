"""A real mmdet model, and small images that need no files."""

import copy
import functools

import numpy as np
from mmdet.datasets import BaseDetDataset, ConcatDataset
from mmdet.registry import DATASETS, TRANSFORMS
from mmengine.config import Config

from .ranks import ROOT
from .runs import On


@TRANSFORMS.register_module(force=True)
class Paint:
    def __init__(self, journal=None):
        self.journal = journal

    def __call__(self, results):
        if self.journal:
            with open(self.journal, 'a') as file:
                file.write(f'{results["img_id"]}\n')
        shape = (results['height'], results['width'])
        image = np.full((*shape, 3), results['img_id'] % 256, np.uint8)
        return dict(results, img=image, img_shape=shape, ori_shape=shape, scale_factor=(1.0, 1.0))


@DATASETS.register_module(force=True)
class Pictures(BaseDetDataset):
    """``portrait`` is a flag for each image, or their number, of which every third is portrait."""

    METAINFO = dict(classes=('common', 'rare'))  # noqa: RUF012

    def __init__(self, portrait, first_id=0, sides=(24, 32), boxes=1, journal=None, **kwargs):
        self.portrait = np.arange(portrait) % 3 == 0 if np.ndim(portrait) == 0 else portrait
        self.first_id, self.sides, self.boxes = first_id, sides, boxes
        steps = [dict(type='mmdet.LoadAnnotations'), dict(type='mmdet.PackDetInputs')]
        kwargs.setdefault('pipeline', [Paint(journal), *steps])
        super().__init__(serialize_data=False, **kwargs)

    def load_data_list(self):
        return [
            dict(
                img_id=self.first_id + i,
                img_path=f'picture_{self.first_id + i}.png',
                width=self.sides[not tall],
                height=self.sides[bool(tall)],
                instances=[dict(bbox=[2, 2, 20, 20], bbox_label=int(i % 5 == 0), ignore_flag=0)]
                * self.boxes,
            )
            for i, tall in enumerate(self.portrait)
        ]


def mix(*portraits):
    return ConcatDataset([Pictures(portrait, pipeline=[]) for portrait in portraits])


@functools.cache
def _tiny_atss():
    model = Config.fromfile(ROOT / 'configs/_base_/tiny_atss.py').model.to_dict()
    model['bbox_head']['num_classes'] = 2
    return model


def detector_config(sizes=(20, 30), journal=None, loader=None, **overrides):
    sources = [
        dict(type='Pictures', portrait=size, first_id=1000 * number, journal=journal)
        for number, size in enumerate(sizes)
    ]
    config = dict(
        default_scope='mmdet',
        model=copy.deepcopy(_tiny_atss()),
        train_dataloader=dict(
            batch_size=[2, 3],
            num_workers=0,
            sampler=dict(type='MultiDataSampler', dataset_ratio=[1, 1]),
            batch_sampler=dict(type='MultiDataAspectRatioBatchSampler', num_datasets=2),
            dataset=dict(type='ConcatDataset', datasets=sources),
        )
        | (loader or {}),
        train_cfg=dict(by_epoch=True, max_epochs=3),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=1e-3, momentum=0.9)),
        default_hooks=dict(checkpoint=None),
    )
    return config | overrides


def recorder(seen):
    """A hook that appends the image ids of each training batch to ``seen``."""
    return On(
        before_train_iter=lambda runner, batch_idx, data_batch: seen.append(
            [sample.img_id for sample in data_batch['data_samples']]
        )
    )
