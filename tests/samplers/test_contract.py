"""The contract of docs/samplers.md, over every sampler."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from mmdet.datasets.samplers import ClassAwareSampler
from mmdet.datasets.samplers import MultiDataSampler as StockMultiDataSampler
from mmengine.dataset import DefaultSampler, InfiniteSampler
from torch.utils.data import ConcatDataset, DistributedSampler

import mmext
from tests.support.ranks import as_rank


class Source:
    """Only metadata, so that 1,024 ranks can each build their sampler."""

    def __init__(self, portrait):
        self.portrait = portrait

    def __len__(self):
        return len(self.portrait)

    def image_sizes(self):
        sides = np.stack([np.full(len(self), 10), 11 + np.arange(len(self)) % 7], axis=1)
        return np.where(self.portrait[:, None], sides, sides[:, ::-1])


class Mix(ConcatDataset):
    metainfo = dict(classes=('a', 'b', 'c'))  # noqa: RUF012

    def get_cat_ids(self, index):
        return [min(index % 7, 2)]


def ratio(dataset):
    return range(1, len(dataset.datasets) + 1)


STEADY = dict(
    multi=lambda d, r, w: mmext.MultiDataSampler(d, list(ratio(d)), seed=3),
    tile=lambda d, r, w: mmext.TileSampler(d, seed=3),
    default=lambda d, r, w: DefaultSampler(d, seed=3),
    unshuffled=lambda d, r, w: DefaultSampler(d, shuffle=False, seed=3, round_up=False),
    infinite=lambda d, r, w: InfiniteSampler(d, seed=3),
    distributed=lambda d, r, w: DistributedSampler(d, w, r, seed=3),
)
VARYING = dict(
    replacement=lambda d, r, w: mmext.MultiDataSampler(d, list(ratio(d)), 3, replacement=True),
    stock=lambda d, r, w: StockMultiDataSampler(d, list(ratio(d)), seed=3),
    class_aware=lambda d, r, w: ClassAwareSampler(d, seed=3),
)
BASES = STEADY | VARYING
both_kinds = pytest.mark.parametrize(
    'kind', ['MultiDataAspectRatioBatchSampler', 'SizeBucketBatchSampler']
)

source = st.tuples(st.integers(1, 150), st.integers(1, 7), st.sampled_from([0, 0.02, 0.5, 1]))
cases = dict(
    sources=st.lists(source, min_size=1, max_size=4),
    world=st.integers(1, 12),
    epoch=st.integers(0, 50),
    drop_last=st.booleans(),
    sync=st.booleans(),
)
quick = settings(
    max_examples=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def make_dataset(sources):
    rng = np.random.default_rng(0)
    return Mix([Source(rng.random(size) < share) for size, _, share in sources])


def on_all_ranks(world, build):
    built = []
    for rank in range(world):
        with as_rank(rank, world):
            built.append(build(rank))
    return built


def job_draws(name, dataset, world, epoch):
    """What the base sampler draws for all ranks, asked of it rank by rank."""
    if name not in ('multi', *VARYING):
        return Counter(range(len(dataset)))
    bases = on_all_ranks(world, lambda rank: BASES[name](dataset, rank, world))
    for base in bases:
        base.set_epoch(epoch)
    return Counter(int(index) for base in bases for index in base)


def check_contract(kind, name, sources, world, epoch, drop_last, sync, even=False):
    dataset, sizes = make_dataset(sources), [size for _, size, _ in sources]
    source_of = np.repeat(np.arange(len(sources)), [size for size, _, _ in sources])
    portrait = np.concatenate([part.portrait for part in dataset.datasets])
    draws = job_draws(name, dataset, world, epoch)

    def build(rank):
        base = BASES[name](dataset, rank, world)
        return getattr(mmext, kind)(base, sizes, None, drop_last, sync, even)

    try:
        samplers = on_all_ranks(world, build)
    except ValueError as error:
        assert 'too little data' in str(error) and drop_last
        batches = np.bincount(source_of[list(draws.elements())], minlength=len(sizes)) // sizes
        assert name in VARYING or (max(batches) if sync else sum(batches)) < world
        return
    length = len(samplers[0])
    for sampler in samplers:
        sampler.sampler.set_epoch(epoch)
    by_rank = [list(sampler) for sampler in samplers]
    assert {len(sampler) for sampler in samplers} == set(map(len, by_rank)) == {length}
    assert list(samplers[-1]) == by_rank[-1]

    batches = [batch for own in by_rank for batch in own]
    mixed, short = Counter(), set()
    for batch in batches:
        (source,) = set(source_of[batch])
        assert 0 < len(batch) <= sizes[source]
        mixed[source] += len(set(portrait[batch])) > 1
        if len(batch) < sizes[source]:
            short.add(source)
    assert max(mixed.values()) <= 1
    assert not (short and drop_last and name in STEADY)
    if sync:
        assert all(len({source_of[b[0]] for b in step}) == 1 for step in zip(*by_rank, strict=True))
    if even:
        steps = source_of[[[batch[0] for batch in own] for own in by_rank]]
        for source in range(len(sizes)):
            assert np.ptp((steps == source).sum(axis=0)) <= 1

    used = Counter(index for batch in batches for index in batch)
    assert set(used) <= set(draws)
    if name in VARYING:
        return
    assert not (used - draws if drop_last else draws - used)
    odd = list((draws - used if drop_last else used - draws).elements())
    odd_by_source = np.bincount(source_of[odd], minlength=len(sizes))
    odd_batches = odd_by_source // sizes if drop_last else -(-odd_by_source // sizes)
    assert (max(odd_batches) if sync else sum(odd_batches)) < world


@both_kinds
@pytest.mark.parametrize('name', BASES)
@quick
@given(**cases)
def test_batch_sampler_keeps_the_contract(kind, name, sources, world, epoch, drop_last, sync):
    check_contract(kind, name, sources, world, epoch, drop_last, sync)


@both_kinds
@pytest.mark.parametrize('name', BASES)
@quick
@given(**{name: cases[name] for name in cases if name != 'sync'})
def test_even_mix_keeps_the_contract(kind, name, sources, world, epoch, drop_last):
    check_contract(kind, name, sources, world, epoch, drop_last, sync=False, even=True)


@pytest.mark.parametrize(
    ('kind', 'world'),
    [
        *(('MultiDataAspectRatioBatchSampler', world) for world in (64, 257, 1024)),
        ('SizeBucketBatchSampler', 64),
    ],
)
@settings(quick, max_examples=2)
@example(name='multi', drop_last=True, sync=False, epoch=1)
@given(
    name=st.sampled_from(list(STEADY)),
    drop_last=cases['drop_last'],
    sync=cases['sync'],
    epoch=cases['epoch'],
)
@pytest.mark.slow
def test_contract_holds_on_many_ranks(kind, world, name, drop_last, sync, epoch):
    check_contract(kind, name, [(3001, 2, 0.3), (4999, 3, 0.02)], world, epoch, drop_last, sync)


@pytest.mark.parametrize('name', ['multi', 'replacement', 'tile'])
@quick
@given(sources=cases['sources'], world=cases['world'], epoch=cases['epoch'])
def test_samplers_split_one_order_evenly(name, sources, world, epoch):
    dataset = make_dataset(sources)
    samplers = on_all_ranks(world, lambda rank: BASES[name](dataset, rank, world))
    for sampler in samplers:
        sampler.set_epoch(epoch)
    shares = [list(sampler) for sampler in samplers]
    assert {len(s) for s in samplers} == set(map(len, shares)) == {-(-len(dataset) // world)}
    assert shares == [list(sampler) for sampler in samplers]
    order = samplers[0].global_order().tolist()
    assert np.transpose(shares).ravel().tolist()[: len(order)] == order
    assert name != 'tile' or sorted(order) == list(range(len(dataset)))
