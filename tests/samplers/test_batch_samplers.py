from collections import Counter

import numpy as np
import pytest
from mmdet.datasets.samplers import AspectRatioBatchSampler as StockAspectRatioBatchSampler
from mmengine.dataset import DefaultSampler, InfiniteSampler, RepeatDataset
from mmengine.runner import Runner
from torch.utils.data import RandomSampler

from mmext import AspectRatioBatchSampler, MultiDataAspectRatioBatchSampler, MultiDataSampler
from tests.support.detectors import Pictures, mix
from tests.support.ranks import as_rank


def epochs(batch_sampler, count):
    for epoch in range(count):
        batch_sampler.sampler.set_epoch(epoch)
        yield list(batch_sampler)


def test_even_mix_gives_25_batches_a_rank_and_loses_nothing():
    dataset, seen = mix(100, 100), [Counter() for _ in range(20)]
    for rank in range(4):
        with as_rank(rank, 4):
            sampler = MultiDataAspectRatioBatchSampler(
                MultiDataSampler(dataset, [1, 1], 0), [2, 2], 2
            )
        for counter, batches in zip(seen, epochs(sampler, 20), strict=True):
            assert len(batches) == len(sampler) == 25
            counter.update(index for batch in batches for index in batch)
    assert all(counter == Counter(range(200)) for counter in seen)


@pytest.mark.parametrize('shuffle', [True, False])
def test_no_image_is_left_out_every_epoch(shuffle):
    lone_portrait = np.arange(41) == 40
    base = DefaultSampler(mix(lone_portrait), shuffle=shuffle, seed=0)
    left_out = Counter()
    for batches in epochs(MultiDataAspectRatioBatchSampler(base, 4), 20):
        left_out.update(set(range(41)) - {index for batch in batches for index in batch})
    assert left_out.total() == 20 and max(left_out.values()) <= 4


@pytest.mark.parametrize('sync', [True, False])
def test_sources_stay_interleaved(sync):
    with as_rank(1, 4):
        base = MultiDataSampler(mix(800, 800), [1, 1], seed=0)
        batches = list(MultiDataAspectRatioBatchSampler(base, [2, 4], sync_sources=sync))
    for quarter in np.array_split([batch[0] >= 800 for batch in batches], 4):
        assert 0.15 < quarter.mean() < 0.55


@pytest.mark.parametrize(('ratio', 'counts'), [([1, 3], {1}), ([3, 5], {1, 2}), ([1, 15], {0, 1})])
def test_even_mix_gives_each_step_and_each_rank_its_share(ratio, counts):
    dataset, firsts = mix(400, 1200), []
    for rank in range(4):
        with as_rank(rank, 4):
            base = MultiDataSampler(dataset, ratio, seed=0)
            sampler = MultiDataAspectRatioBatchSampler(base, 2, even_mix=True)
        firsts.append([batch[0] < 400 for batch in sampler])
    assert set(np.sum(firsts, axis=0)) == counts
    share = ratio[0] / sum(ratio)
    assert np.mean(firsts, axis=1) == pytest.approx([share] * 4, rel=0.5)  # By rank.
    assert np.array(firsts)[:, :100].mean() == pytest.approx(share, rel=0.3)


@pytest.mark.parametrize('kind', [AspectRatioBatchSampler, MultiDataAspectRatioBatchSampler])
@pytest.mark.parametrize('sides', [(0.3, 0.8), (480.2, 480.7), (2.0**31, 2.0**32)])
def test_sizes_need_not_be_small_whole_numbers(kind, sides):
    dataset = Pictures(np.arange(100) % 2 == 0, sides=sides, pipeline=[])
    batches = list(kind(DefaultSampler(dataset, seed=0), 5))
    assert [len({index % 2 for index in batch}) for batch in batches] == [1] * 20


def test_infinite_sampler_gives_a_new_order_each_pass():
    sampler = MultiDataAspectRatioBatchSampler(InfiniteSampler(mix(12, 12), seed=0), 2)
    first, second = epochs(sampler, 2)
    assert first != second and len(first) == len(second) == len(sampler) == 12


def test_nested_wrappers():
    balanced = dict(type='ClassBalancedDataset', dataset=Pictures(20), oversample_thr=0.9)
    mosaic = dict(
        type='mmdet.MultiImageMixDataset', dataset=Pictures(9, first_id=1000), pipeline=[]
    )
    dataset = RepeatDataset(dict(type='mmdet.ConcatDataset', datasets=[balanced, mosaic]), 3)
    sampler = MultiDataAspectRatioBatchSampler(DefaultSampler(dataset, seed=0), [2, 3], 2)
    mixed = 0
    for batch in sampler:
        infos = [dataset.get_data_info(index) for index in batch]
        assert {info['img_id'] >= 1000 for info in infos} == {len(batch) == 3}
        mixed += len({info['width'] for info in infos}) > 1
    assert mixed <= 2


def test_custom_sampler_can_offer_its_order():
    class Backwards(DefaultSampler):
        def global_order(self):
            return range(len(self.dataset) - 1, -1, -1)

    base = Backwards(mix([False] * 4), seed=0)
    assert list(MultiDataAspectRatioBatchSampler(base, 2)) == [[3, 2], [1, 0]]


class OwnOrder(DefaultSampler):
    def __iter__(self):
        return iter([self.rank])


@pytest.mark.parametrize('unsafe', [RandomSampler, OwnOrder])
def test_unsafe_sampler_is_refused_by_name(unsafe):
    with pytest.raises(TypeError, match=unsafe.__name__):
        MultiDataAspectRatioBatchSampler(unsafe(mix(8, 8)), 2)


@pytest.mark.parametrize('rank', [0, 3])
@pytest.mark.parametrize(
    ('sizes', 'options', 'message'),
    [
        ((8, 8), dict(batch_size=[2, 2, 2]), r'\[2, 2, 2\] lists 3 sizes for 2 sources'),
        ((8, 8), dict(batch_size=[2, 0]), r'batch_size\[1\]=0 must be'),
        ((8, 8), dict(batch_size=2.5), 'batch_size=2.5'),
        ((8, 8), dict(batch_size=2, num_datasets=3), 'num_datasets=3, but the dataset has 2'),
        ((8, 8), dict(batch_size=1, even_mix=True, sync_sources=True), 'set only one of them'),
        ((8, 0), dict(batch_size=1), 'source 1 is empty'),
        ((8, 8), dict(batch_size=8), r'too little data .* \[8, 8\] .* 4 ranks; lower batch_size'),
    ],
)
def test_bad_input(rank, sizes, options, message):
    with as_rank(rank, 4), pytest.raises(ValueError, match=message):
        MultiDataAspectRatioBatchSampler(DefaultSampler(mix(*sizes), seed=0), **options)


@pytest.mark.parametrize('kind', [AspectRatioBatchSampler, MultiDataAspectRatioBatchSampler])
@pytest.mark.parametrize('height', [{}, dict(height=None), dict(height=np.nan)])
def test_image_without_a_size(kind, height):
    dataset = mix(4, 4)
    del dataset.datasets[1].data_list[2]['height']
    dataset.datasets[1].data_list[2].update(height)
    with pytest.raises(ValueError, match=r'picture_2\.png\) has no width and height'):
        kind(DefaultSampler(dataset, seed=0), 2)


def test_source_that_never_fills_a_batch_is_announced(log):
    MultiDataAspectRatioBatchSampler(DefaultSampler(mix(20, 3), seed=0), 4)
    assert 'Source 1 is never trained on' in log()


def test_exactly_full_last_batch_is_kept():
    base = DefaultSampler(Pictures([True, False]), shuffle=False)
    assert list(StockAspectRatioBatchSampler(base, 2, drop_last=True)) == []
    assert list(AspectRatioBatchSampler(base, 2, drop_last=True)) == [[0, 1]]


@pytest.mark.parametrize('drop_last', [True, False])
def test_otherwise_the_batches_are_mmdets(drop_last):
    rng = np.random.default_rng(0)
    for seed in range(60):
        base = DefaultSampler(Pictures(rng.random(rng.integers(1, 40)) < 0.4), seed=seed)
        size = int(rng.integers(1, 6))
        sampler = AspectRatioBatchSampler(base, size, drop_last)
        ours, stock = list(sampler), list(StockAspectRatioBatchSampler(base, size, drop_last))
        assert len(ours) == len(sampler) and ours[: len(stock)] == stock
        assert len(ours) - len(stock) <= drop_last


def test_replacement_is_logged_once(log):
    MultiDataAspectRatioBatchSampler(MultiDataSampler(mix(4, 4), [1, 1], seed=0), 2)
    assert log().count("mmext replaces mmdet's") == 1


@pytest.mark.parametrize('kind', [AspectRatioBatchSampler, MultiDataAspectRatioBatchSampler])
@pytest.mark.parametrize(
    'sampler', [dict(type=DefaultSampler), dict(type=MultiDataSampler, dataset_ratio=[1, 1])]
)
def test_num_batch_per_epoch(kind, sampler):
    options = dict(batch_size=2, num_workers=0, num_batch_per_epoch=4, dataset=mix(30, 30))
    loader = Runner.build_dataloader(
        dict(options, sampler=sampler, batch_sampler=dict(type=kind)), 0
    )
    assert len(list(loader.batch_sampler)) == len(loader) == 4
