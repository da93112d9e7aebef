"""The order of tiles when they do not fit in the cache."""

import numpy as np
import pytest
from mmdet.datasets import ConcatDataset

import mmext
from tests.support.ranks import as_rank
from tests.support.scenes import tiles, write_blank_scenes

pytestmark = pytest.mark.usefixtures('fresh_cache')

SIDE, BLOCKS = 4096, 64


@pytest.fixture
def root(tmp_path):
    """Each scene has 16 MiB."""
    return write_blank_scenes(tmp_path, 16, SIDE)


def dataset_of(root, scenes='*.vrt', size='25.6MiB'):
    return tiles(root, scenes, tile_size=512, overlap=128, cache=dict(size=size))


def decodes(dataset, order):
    counted = getattr(dataset, 'datasets', [dataset])[0]
    before = counted.cache_counters()['misses']
    for index in order:
        dataset[index]
    return (counted.cache_counters()['misses'] - before) / (16 * BLOCKS)


def scenes_in_16(order):
    runs = np.lib.stride_tricks.sliding_window_view(np.array(order) // 121, 16)
    return np.mean([len(set(run)) for run in runs])


def test_a_plain_shuffle_where_the_data_fits(root):
    order = list(mmext.TileSampler(dataset_of(root, '0[01].vrt', '40MiB'), seed=4))
    assert order == np.random.default_rng([4, 0]).permutation(242).tolist()


def test_a_sweep_decodes_little_and_stays_varied(root):
    dataset = dataset_of(root)
    sampler = mmext.TileSampler(dataset, seed=0)
    first = list(sampler)
    sampler.set_epoch(1)
    second = list(sampler)
    assert sorted(first) == sorted(second) == list(range(len(dataset)))
    assert len(set(first[:200]) & set(second[:200])) < 100
    assert decodes(dataset, first) <= 1.25 and scenes_in_16(first) >= 5
    assert decodes(dataset, np.random.default_rng(0).permutation(len(dataset))[:500]) > 1


def test_a_cache_for_very_few_regions_is_warned_of(root, log):
    mmext.TileSampler(dataset_of(root, size='6MiB'), seed=0)
    assert 'sweeping 2 regions' in log() and 'can cost accuracy' in log()


def machine_orders(build, monkeypatch):
    """What each of two machines with two ranks reads, in step order."""
    monkeypatch.setenv('GROUP_WORLD_SIZE', '2')
    shares = []
    for rank in range(4):
        with as_rank(rank, 4):
            shares.append([np.atleast_1d(item).tolist() for item in build()])
    assert len(set(map(len, shares))) == 1
    return [
        [
            index
            for step in zip(*shares[first : first + 2], strict=True)
            for batch in step
            for index in batch
        ]
        for first in (0, 2)
    ]


@pytest.mark.parametrize('kind', ['tiles', 'mix', 'batches', 'synced batches'])
def test_ranks_share_regions_and_machines_do_not(root, monkeypatch, kind):
    dataset = ConcatDataset(
        [dataset_of(root, '0[0-7].vrt'), dataset_of(root, ['0[89].vrt', '1*.vrt'])]
    )

    def build():
        if kind == 'tiles':
            return mmext.TileSampler(dataset, seed=0)
        sampler = mmext.MultiDataSampler(dataset, [1, 1], seed=0)
        if kind == 'mix':
            return sampler
        return mmext.MultiDataAspectRatioBatchSampler(sampler, 2, sync_sources='synced' in kind)

    first, second = machine_orders(build, monkeypatch)
    assert sorted(first + second) == list(range(len(dataset)))
    assert decodes(dataset, first) + decodes(dataset, second) < 1.45
