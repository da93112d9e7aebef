"""A job of a few milliseconds a step in which every random draw counts. It needs mmengine alone."""

import random

import numpy as np
import torch
from mmengine.dataset import BaseDataset
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, METRICS, MODELS, TRANSFORMS

from .runs import On


@TRANSFORMS.register_module(force=True)
class Jitter:
    """Draws from all three global generators. ``journal`` names a file that lists what is loaded."""

    def __init__(self, journal=None, offset=0):
        self.journal, self.offset = journal, offset

    def __call__(self, results):
        if self.journal:
            with open(self.journal, 'a') as file:
                print(results['number'], file=file)
        shift = np.sin(results['number']) + np.random.rand() + random.random() + self.offset
        return dict(inputs=torch.rand(3, 2, 2) + shift, number=results['number'])


@DATASETS.register_module(force=True)
class Numbered(BaseDataset):
    """Samples ``first`` and on, of which every third is portrait."""

    METAINFO = dict(classes=('a', 'b', 'c'))  # noqa: RUF012

    def __init__(self, size, first=0, journal=None):
        self.numbers = range(first, first + size)
        super().__init__(pipeline=[Jitter(journal)], serialize_data=False)

    def load_data_list(self):
        return [dict(number=n, width=3 if n % 3 else 1, height=2) for n in self.numbers]

    def get_cat_ids(self, index):
        return [min(index % 5, 2)]


@MODELS.register_module(force=True)
class ToyNet(BaseModel):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Conv2d(3, 4, 1),
            torch.nn.BatchNorm2d(4),
            torch.nn.Dropout(0.3),
            torch.nn.Conv2d(4, 2, 1),
        )

    def forward(self, inputs, number, mode='tensor'):
        errors = (self.layers(torch.stack(inputs)) - 1).square().mean(dim=(1, 2, 3))
        if mode == 'loss':
            return dict(loss=errors.mean() * (1 + np.random.rand() + random.random()))
        return [dict(error=error) for error in errors.tolist()]


@METRICS.register_module(force=True)
class MeanError(BaseMetric):
    default_prefix = 'toy'

    def process(self, data_batch, data_samples):
        self.results += [sample['error'] for sample in data_samples]

    def compute_metrics(self, results):
        return dict(loss=float(np.mean(results)))


def toy_loader(
    sampler='DefaultSampler', batch_sampler=None, sizes=(10, 14), journal=None, **options
):
    """Samples are numbered from 0 through all sources. A sampler is a name or a config."""
    firsts = np.cumsum([0, *sizes]).tolist()
    sources = [
        dict(type='Numbered', size=size, first=first, journal=journal)
        for size, first in zip(sizes, firsts, strict=False)
    ]
    loader = dict(
        batch_size=2,
        num_workers=0,
        sampler=dict(type=sampler) if isinstance(sampler, str) else sampler,
        batch_sampler=dict(type=batch_sampler) if isinstance(batch_sampler, str) else batch_sampler,
        dataset=dict(type='ConcatDataset', datasets=sources) if len(sizes) > 1 else sources[0],
    )
    return loader | options


def toy_config(loop, loader=None, **overrides):
    config = dict(
        model=dict(type='ToyNet'),
        train_dataloader=loader or toy_loader(),
        train_cfg=loop,
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01, momentum=0.9)),
        default_hooks=dict(checkpoint=None),
    )
    return config | overrides


def numbers_into(seen):
    """A hook that appends the numbers of each training batch to ``seen``."""
    return On(
        before_train_iter=lambda runner, batch_idx, data_batch: seen.append(data_batch['number'])
    )
