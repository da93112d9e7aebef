import numpy as np
import pytest
from mmdet.datasets.samplers import MultiDataSampler as StockMultiDataSampler
from torch.utils.data import ConcatDataset

from mmext import MultiDataSampler
from tests.support.detectors import Pictures, mix
from tests.support.ranks import as_rank


def ranges(*sizes):
    return ConcatDataset([range(size) for size in sizes])


def draws(sampler, epochs):
    orders = []
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        orders.append(np.array(list(sampler)))
    return orders


def test_every_epoch_has_the_exact_ratio():
    for order in draws(MultiDataSampler(ranges(130, 20, 50), [1, 4, 0], seed=0), 5):
        assert np.histogram(order, [0, 130, 150, 200])[0].tolist() == [40, 160, 0]


@pytest.mark.parametrize('sizes', [(130, 7), (9000, 1), (50, 5000)])
def test_no_image_comes_twice_before_all_have_come_once(sizes):
    order = np.concatenate(draws(MultiDataSampler(ranges(*sizes), [1, 2], seed=0), 7))
    for start, size in ((0, sizes[0]), (sizes[0], sizes[1])):
        own = order[(order >= start) & (order < start + size)] - start
        passes = own[: len(own) // size * size].reshape(-1, size)
        assert len(passes) >= 2 and (np.sort(passes) == np.arange(size)).all()
        assert size == 1 or (passes[0] != passes[1]).any()


def test_replacement_draws_independently():
    (order,) = draws(MultiDataSampler(ranges(5000, 5000), [1, 1], seed=0, replacement=True), 1)
    assert len(set(order)) / len(order) == pytest.approx(1 - np.exp(-1), abs=0.015)


@pytest.mark.parametrize('round_up', [True, False])
def test_epoch_size_is_mmdets(round_up):
    for rank in range(4):
        with as_rank(rank, 4):
            ours = MultiDataSampler(mix(10, 7), [1, 4], 0, round_up)
            assert len(list(ours)) == len(ours)
            assert len(ours) == len(StockMultiDataSampler(mix(10, 7), [1, 4], 0, round_up))


def test_more_than_2_to_the_24_images():
    order = MultiDataSampler(ranges(2**23 + 1, 2**23 + 1), [1, 1], seed=0).global_order()
    assert np.bincount(order).tolist().count(1) == 2**24 + 2


@pytest.mark.parametrize(
    ('sizes', 'ratio', 'message'),
    [
        ((4, 4), [1], r'dataset_ratio=\[1\] must list one number for each of 2'),
        ((4, 4), 1, 'dataset_ratio=1 must list'),
        ((4, 4), [1, -1], r'\[1, -1\] must hold no negative'),
        ((4, 4), [0, 0], 'at least one above 0'),
        ((0, 4), [1, 1], 'source 0 is empty'),
    ],
)
def test_bad_input(sizes, ratio, message):
    with pytest.raises(ValueError, match=message):
        MultiDataSampler(ranges(*sizes), ratio)


def test_needs_sources():
    with pytest.raises(TypeError, match='needs a ConcatDataset, not Pictures'):
        MultiDataSampler(Pictures(3), [1])
