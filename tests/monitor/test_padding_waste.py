"""The finding padding_waste, in real runs of mmdet's pipelines."""

import re

import pytest
from mmdet.models import DetDataPreprocessor
from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import nn

from mmext.monitor.findings.padding import padding_waste, wasted_shares
from mmext.monitor.hooks.padding_check import STEPS
from tests.support.ranks import run_ranks
from tests.support.runs import On, build, findings, log_text
from tests.support.shapes import (
    DINO,
    FASTER_RCNN,
    THE_LINE,
    stock_loader,
    useful_share,
    write_photos,
)


@MODELS.register_module(force=True)
class Brightness(BaseModel):
    def __init__(self, **options):
        super().__init__(DetDataPreprocessor(**options))
        self.layer = nn.Linear(1, 1)

    def forward(self, inputs, data_samples, mode):
        return dict(loss=self.layer(inputs.mean()[None] / 255).square())


@pytest.fixture(scope='module')
def photos(tmp_path_factory):
    write_photos(root := tmp_path_factory.mktemp('photos'), 400, 8)
    return root


def train(rank, work_dir, loader, model=None, **overrides):
    """Returns the shapes of each step's images."""
    config = dict(
        default_scope='mmdet',
        model=dict(model or {}, type='Brightness'),
        train_dataloader=loader,
        train_cfg=dict(by_epoch=False, max_iters=STEPS + 20),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
        default_hooks=dict(checkpoint=None),
        custom_hooks=[dict(type='PhaseTimerHook')],
        randomness=dict(seed=0),
    )
    shapes = []

    def note(runner, data_batch, **_):
        shapes.append([image.shape[1:] for image in data_batch['inputs']])

    build(work_dir, config | overrides, [On(before_train_iter=note)]).train()
    return shapes[:STEPS]


def advice(work_dir):
    assert 'failed and is off' not in log_text(work_dir)
    return [f['message'] for f in findings(work_dir) if f['kind'] == 'padding_waste']


def test_it_tells_padding_from_waiting():
    wide, tall, small = (1, 2, 2), (2, 1, 0.5), (1, 1, 1)
    assert wasted_shares([[[[wide, tall]], [[small], [small]]]]) == (4 / 16, 6 / 16)


def test_waiting_for_a_larger_batch_is_not_its_matter():
    steps = [[[[(8, 8, 1)]], [[(8, 8, 1)] * 4]]]
    assert wasted_shares(steps) == (0, 3 / 8) and padding_waste(steps, True, '') is None


def test_it_gives_the_measured_share_of_all_ranks(tmp_path, photos):
    shapes = run_ranks(train, 2, tmp_path, stock_loader(DINO, photos, 10))
    (message,) = advice(tmp_path)
    assert message.startswith(f'{1 - useful_share(zip(*shapes, strict=True)):.0%} of the computed')
    assert message.endswith("dict(batch_sampler=dict(type='SizeBucketBatchSampler'))")
    assert re.search(r'[1-9]\d*% padding, and [1-9]\d*% waiting', message)


def test_a_rank_that_takes_its_images_one_by_one_pads_none(tmp_path, photos):
    loader = stock_loader(DINO, photos, 10) | dict(batch_size=1)
    options = dict(hooks=False, share_datasets=False, global_batch=4)
    shapes = train(0, tmp_path, loader, runner_type='ResilientRunner', resilience=options)
    assert len(shapes[0]) == 4 and advice(tmp_path) == []


@pytest.mark.parametrize(
    'own', [dict(batch_sampler=None), dict(batch_sampler=None, drop_last=True)]
)
def test_its_line_works_and_ends_the_finding(tmp_path, photos, own):
    loader = stock_loader(FASTER_RCNN, photos, 10) | dict(own, batch_size=4)
    before = train(0, tmp_path / 'a', loader)
    (message,) = advice(tmp_path / 'a')
    (tmp_path / 'base.py').write_text(f'train_dataloader = {loader}')
    (tmp_path / 'own.py').write_text(f"_base_ = 'base.py'\n{message.partition('config: ')[2]}")
    after = train(0, tmp_path / 'b', Config.fromfile(tmp_path / 'own.py').train_dataloader)
    assert useful_share(zip(after)) > useful_share(zip(before)) + 0.1
    assert advice(tmp_path / 'b') == []


def with_pipeline(loader, *transforms):
    load, label, *_, pack = loader['dataset']['pipeline']
    return loader | dict(
        dataset=loader['dataset'] | dict(pipeline=[load, label, *transforms, pack])
    )


FIXED_PAD = dict(batch_augments=[dict(type='BatchFixedSizePad', size=(140, 140))])
SQUARE = dict(type='Resize', scale=(33, 33))
ANY_SIZE = dict(type='RandomResize', scale=[(20, 20), (40, 40)])
EXPAND = dict(type='Expand')  # Its size is each image's own.
NO_HELP = dict(
    in_use=lambda loader: (with_pipeline(loader, ANY_SIZE, EXPAND) | THE_LINE, {}),
    fixed_size=lambda loader: (with_pipeline(loader, SQUARE), dict(pad_size_divisor=32)),
    padded_by_the_model=lambda loader: (loader, FIXED_PAD),
    not_shared=lambda loader: (with_pipeline(loader, SQUARE, EXPAND), {}),
)


@pytest.mark.parametrize('case', NO_HELP)
def test_it_is_silent_where_the_line_would_not_help(tmp_path, photos, case):
    train(0, tmp_path, *NO_HELP[case](stock_loader(DINO, photos, 10) | dict(batch_size=4)))
    assert advice(tmp_path) == []
