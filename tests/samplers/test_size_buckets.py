"""Which images meet under SizeBucketBatchSampler, and what their pipelines make of them."""

import copy
import pickle
import random
from collections import Counter
from itertools import combinations, islice

import numpy as np
import pytest
from mmdet.datasets.samplers import MultiSourceSampler
from mmengine.config import Config
from mmengine.dataset import Compose, DefaultSampler, RepeatDataset
from mmengine.registry import DATASETS, init_default_scope
from mmengine.runner import Runner
from scipy.stats import ks_2samp
from torch.utils.data import ConcatDataset

import mmext
from mmext.compat.random_shapes import shape_decisions
from mmext.data.samplers.shaped_draws import ShapedDraw
from tests.support.detectors import Paint, Pictures
from tests.support.ranks import as_rank
from tests.support.shapes import (
    DINO,
    FASTER_RCNN,
    MASK_RCNN,
    THE_LINE,
    sizes_like_coco,
    stock_loader,
    useful_share,
    write_photos,
)

from .test_contract import on_all_ranks

SHRINK = 4


@pytest.fixture(scope='module')
def photos(tmp_path_factory):
    write_photos(root := tmp_path_factory.mktemp('photos'), 3000, 8)
    return root


@pytest.fixture(autouse=True)
def _seeded(_no_default_scope):
    init_default_scope('mmdet')
    np.random.seed(0)


class Sized(Pictures):
    def __init__(self, count, seed=0):
        self.sizes = sizes_like_coco(count, np.random.default_rng(seed))
        super().__init__(count, pipeline=[])

    def image_sizes(self):
        return self.sizes


def job_steps(dataset, epoch=0, ranks=4, batch_size=2, **options):
    """The draws of each step, on all ranks."""

    def build(_):
        base = DefaultSampler(dataset, seed=1)
        base.set_epoch(epoch)
        return list(mmext.SizeBucketBatchSampler(base, batch_size, **options))

    steps = zip(*on_all_ranks(ranks, build), strict=True)
    return [[draw for batch in step for draw in batch] for step in steps]


@pytest.mark.parametrize('options', [{}, dict(sync_sources=True), dict(even_mix=True)])
def test_a_step_has_one_aspect_ratio_and_one_seed_and_steps_come_in_no_order_of_shape(options):
    dataset = ConcatDataset([Sized(3000), Sized(3000, seed=1)])
    ratios = np.log(np.divide(*np.concatenate([part.sizes for part in dataset.datasets]).T))
    steps = job_steps(dataset, **options)
    assert np.mean([np.ptp(ratios[step]) for step in steps]) < 0.04
    shapes = np.array([ratios[step].mean() for step in steps])
    assert all(abs(part.mean() - shapes.mean()) < 0.08 for part in np.array_split(shapes, 5))
    assert np.corrcoef(shapes[1:], shapes[:-1])[0, 1] < 0.1
    mixed = np.mean([len({draw // 3000 for draw in step}) > 1 for step in steps])
    assert mixed == 0 if 'sync_sources' in options else mixed > 0.8

    seeds = [
        {draw.shape_seed for draw in step} for step in steps + job_steps(dataset, 1, **options)
    ]
    assert set(map(len, seeds)) == {1} and len(set.union(*seeds)) == len(seeds)


def test_few_images_still_meet_others_in_each_epoch_and_rarely_their_own_copies():
    dataset = Sized(200)
    first, second = (
        {pair for step in job_steps(dataset, epoch) for pair in combinations(sorted(step), 2)}
        for epoch in range(2)
    )
    assert len(first & second) < 0.25 * len(first)
    steps = job_steps(RepeatDataset(dataset, 30))
    assert np.mean([len({draw % 200 for draw in step}) for step in steps]) > 7


def loaded_steps(options, steps, ranks=8):
    by_rank = []
    for rank in range(ranks):
        with as_rank(rank, ranks):
            loader = Runner.build_dataloader(options, seed=0)
        options = options | dict(dataset=loader.dataset)
        by_rank.append(list(islice(loader, steps)))
    return list(zip(*by_rank, strict=True))


@pytest.mark.parametrize('name', [FASTER_RCNN, MASK_RCNN, DINO])
def test_nearly_all_pixels_are_useful(photos, name):
    options = stock_loader(name, photos, SHRINK)
    options['dataset'] = DATASETS.build(options['dataset'])
    stock, ours = (loaded_steps(options | line, 12) for line in ({}, THE_LINE))

    def share(steps):
        return useful_share([[i.shape[1:] for i in b['inputs']] for b in step] for step in steps)

    assert share(stock) < 0.9 and share(ours) > 0.95
    flips = [{sample.flip for batch in step for sample in batch['data_samples']} for step in ours]
    assert flips == [{False, True}] * 12


def sharing(dataset):
    mmext.SizeBucketBatchSampler(DefaultSampler(dataset, seed=0), 1)
    return dataset


def pictures(*transforms):
    return Pictures(
        3, sides=(48, 64), pipeline=[Paint(), dict(type='LoadAnnotations'), *transforms]
    )


RESIZE = dict(type='RandomResize', scale=(64, 64), ratio_range=(0.5, 2), keep_ratio=True)
CROP = dict(type='RandomCrop', crop_type='absolute_range', crop_size=(8, 40))


def dino(photos):
    return pictures(*stock_loader(DINO, photos, 10)['dataset']['pipeline'][2:-1])


def mosaic(_):
    pipeline = [dict(type='Mosaic', img_scale=(48, 48), bbox_clip_border=False), RESIZE]
    inner = pictures(CROP | dict(allow_negative_crop=True))
    return DATASETS.build(dict(type='MultiImageMixDataset', dataset=inner, pipeline=pipeline))


def traits(sample):
    """The shape, where the boxes have gone, and how much the images of a mosaic differ."""
    boxes = sample['gt_bboxes']
    spread = float(boxes.areas.std(unbiased=False)) if len(boxes) else 0
    return *sample['img'].shape[:2], np.divide(*sample['img'].shape[:2]), boxes.tensor.sum(), spread


# Most of the second one's crops miss the box, and the dataset then draws another image.
@pytest.mark.parametrize('make', [dino, lambda _: pictures(RESIZE, CROP, RESIZE), mosaic])
def test_each_image_keeps_its_own_distribution(photos, make):
    stock, ours = make(photos), sharing(make(photos))
    before = [traits(stock[1]) for _ in range(400)]
    after = [traits(ours[ShapedDraw(1, seed)]) for seed in range(400)]
    for pair in zip(np.transpose(before), np.transpose(after), strict=True):
        assert ks_2samp(*pair).pvalue > 0.002


def test_decisions_of_one_sample_are_independent():
    class Note:
        def __call__(self, results):
            return dict(results, first=results['scale'])

    dataset = sharing(pictures(RESIZE, Note(), RESIZE))
    samples = [dataset[ShapedDraw(1, seed)] for seed in range(200)]
    assert (
        abs(np.corrcoef([(s['first'][0], s['scale'][0]) for s in samples], rowvar=False)[0, 1])
        < 0.2
    )


class RandomShortestSize:
    def __call__(self, results):
        return dict(results, img=results['img'][: random.randint(1, 48)])


def shapes_in_a_step(dataset):
    return {dataset[ShapedDraw(1, 7)]['img'].shape for _ in range(12)}


COLOUR = dict(type='PhotoMetricDistortion')
ANY_CROP = CROP | dict(allow_negative_crop=True)


@pytest.mark.parametrize(
    'transform',
    [
        RESIZE,
        ANY_CROP,
        dict(type='RandomCrop', crop_type='relative_range', crop_size=(0.9, 0.9)),
        dict(type='RandomChoiceResize', scales=[20, 30, 40], resize_type='ResizeShortestEdge'),
        dict(type='RandomChoice', transforms=[[COLOUR], [dict(type='Resize', scale=(9, 9))]]),
        dict(type='RandomApply', transforms=[ANY_CROP]),
        RandomShortestSize(),
    ],
)
def test_what_decides_the_shape_is_shared_but_only_in_training(transform):
    random.seed(0)
    dataset = sharing(pictures(transform))
    assert len(shapes_in_a_step(dataset)) == 1
    assert len(shapes_in_a_step(pickle.loads(pickle.dumps(dataset)))) == 1  # As a worker gets it.
    for other in (dataset, copy.copy(dataset), copy.deepcopy(dataset)):
        assert len({other[1]['img'].shape for _ in range(20)}) > 1


def test_the_place_of_a_crop_and_a_choice_of_colours_stay_each_images_own():
    choice = dict(
        type='RandomChoice', transforms=[[dict(type='Invert')], [dict(type='RandomFlip', prob=1.0)]]
    )
    dataset = sharing(pictures(ANY_CROP, choice))
    samples = [dataset[ShapedDraw(1, 7)] for _ in range(12)]
    assert len({sample['homography_matrix'][1, 2] for sample in samples}) > 4
    assert {'flip' in sample for sample in samples} == {False, True}


@pytest.mark.parametrize(
    'last',
    [
        dict(type='Pad', size=(128, 128)),
        dict(type='Resize', scale=(32, 32)),
        dict(type='CachedMixUp', img_scale=(32, 32)),
    ],
)
def test_nothing_is_shared_ahead_of_a_transform_that_sets_the_size_or_mixes_in_earlier_samples(
    last,
):
    assert len([*shape_decisions(pictures(last, RESIZE))]) == 1
    assert [*shape_decisions(pictures(RESIZE, last))] == []


def test_a_pipeline_that_a_hook_switches_to_is_shared_too():
    dataset = sharing(ConcatDataset([inner := pictures()]))
    shapes_in_a_step(dataset)
    inner.pipeline = Compose([Paint(), RESIZE])
    assert len(shapes_in_a_step(dataset)) == 1


def test_the_line_merges_over_the_keys_of_another_batch_sampler(tmp_path):
    base = dict(type='MultiDataAspectRatioBatchSampler', num_datasets=2, drop_last=True)
    (tmp_path / 'base.py').write_text(f'train_dataloader = dict(batch_sampler={base})')
    (tmp_path / 'own.py').write_text(f"_base_ = 'base.py'\ntrain_dataloader = {THE_LINE}")
    options = Config.fromfile(tmp_path / 'own.py').train_dataloader | dict(
        batch_size=[2, 3],
        sampler=dict(type='MultiDataSampler', dataset_ratio=[1, 1]),
        dataset=ConcatDataset([Sized(9), Sized(17)]),
    )
    batches = Runner.build_dataloader(options, seed=0).batch_sampler
    assert isinstance(batches, mmext.SizeBucketBatchSampler)
    assert Counter(map(len, batches)) == {2: 6, 3: 4}


def test_a_sampler_whose_draws_cannot_be_known_is_refused():
    base = MultiSourceSampler(ConcatDataset([Sized(9), Sized(17)]), 2, [1, 1], seed=0)
    with pytest.raises(TypeError, match=r'MultiSourceSampler.*remove it from train_dataloader'):
        mmext.SizeBucketBatchSampler(base, 2)
