"""What is read ahead: that it follows the sampler, stays in its budget, and changes no pixel."""

import copy
import os
from multiprocessing.util import Finalize

import numpy as np
import pytest
from mmengine.dataset import ConcatDataset, DefaultSampler, RepeatDataset
from torch.utils.data import BatchSampler, DataLoader

import mmext
from mmext.data.samplers.epochs import Epochs
from mmext.geo.cache.blocks import attach
from mmext.geo.cache.prefetch import DrawOrder, prefetch_threads
from tests.support.ranks import as_rank, run_ranks, wait_until
from tests.support.scenes import cut, tiles, write_scene
from tests.support.servers import Server

ORDER = np.random.default_rng(0).permutation(5000).tolist()


@pytest.fixture
def draw_order():
    draw_order = DrawOrder(world_size=4)
    draw_order.expect(np.array(ORDER), 1)
    return draw_order


def test_it_follows_the_order_from_its_start_or_from_a_resume(draw_order):
    assert draw_order.following(ORDER[0], 3, 1) == ORDER[1:4]
    assert draw_order.following(ORDER[900], 3, 1) == []
    assert draw_order.following(ORDER[901], 3, 1) == []
    assert draw_order.following(ORDER[902], 3, 1) == ORDER[903:906]


def test_mosaics_random_tiles_lead_nowhere(draw_order):
    extras = iter(ORDER[1000::7])
    for place in range(100):
        assert draw_order.following(ORDER[place], 2, 1) == ORDER[place + 1 : place + 3]
        assert [draw_order.following(next(extras), 2, 1) for _ in range(4)] == [[]] * 4


def test_a_worker_that_reads_every_third_draw(draw_order):
    for place in range(2, 30, 3):
        assert draw_order.following(ORDER[place], 2, 3) == ORDER[place + 1 : place + 3]


def test_repeated_draws_a_share_and_a_shorter_order(draw_order):
    draw_order.expect(np.array([5, 7, 20, 9, 7, 30, 40, 50]), 0.5)
    assert [draw_order.following(i, 4, 1) for i in (9, 7)] == [[], [30, 40]]
    assert copy.deepcopy(draw_order).following(5, 4, 1) == []


def test_without_an_order_it_follows_a_validations_steps():
    draw_order = DrawOrder(world_size=4)
    assert [draw_order.following(i, 2, 1) for i in (1, 5, 9)] == [[], [], [13, 17]]
    # The first of three workers, with batches of two.
    draw_order = DrawOrder(world_size=1)
    assert [draw_order.following(i, 2, 3) for i in (0, 1, 6, 7)] == [[], [], [7, 8], [8, 9]]
    assert draw_order.following(5, 2, 3) == []


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """Makes datasets of 64 tiles, each a block of 256 KiB."""
    monkeypatch.setenv('NO_PROXY', '127.0.0.1')
    write_scene(tmp_path / 'a.tif', pixels=np.ones((4096, 4096, 1), np.uint8), driver='COG')
    with Server(tmp_path) as server:
        yield lambda **more: tiles(
            '', f'http://127.0.0.1:{server.port}/a.tif', tile_size=512, **more
        )
        prefetch_threads().stop()


def cached(dataset):
    windows = (dataset.get_data_info(index)['window'] for index in range(len(dataset)))
    return {n for n, window in enumerate(windows) if not dataset.readers[0].absent_blocks(window)}


def test_it_reads_the_next_tiles_and_no_more_than_its_share_of_the_cache(remote):
    dataset = remote(cache=dict(size='21MiB'))  # A quarter is five tiles of four blocks.
    order = list(mmext.TileSampler(dataset, seed=0))
    dataset[order[0]]
    wait_until(lambda: cached(dataset) == set(order[:6]))
    prefetch_threads().stop()
    assert dataset.cache_counters()['misses'] == 6


def first_of(batch):
    wait_until(lambda: batch[0]['reader'].cache.counters()['misses'] == 6)


@pytest.mark.slow
def test_a_spawned_worker_gets_the_order_that_is_stated_after_its_start(remote):
    dataset = remote(cache=dict(size='21MiB'))
    sampler = mmext.TileSampler(dataset, seed=0)

    def first_batch():
        yield [next(iter(sampler))]

    options = dict(num_workers=1, multiprocessing_context='spawn', collate_fn=first_of, timeout=90)
    list(DataLoader(dataset, batch_sampler=first_batch(), **options))
    assert cached(dataset) == set(list(sampler)[:6])


def store_while_exiting(rank, folder):
    cache = attach(folder / 'cache', 1 << 20)

    def late_thread():
        cache.fetch((1, 2), lambda key: np.ones(8, np.uint8))

    Finalize(None, late_thread, exitpriority=-2)  # After the process has left the cache.


def test_a_block_that_arrives_while_its_worker_exits_goes_into_the_cache(tmp_path):
    cache = attach(tmp_path / 'cache', 1 << 20)
    run_ranks(store_while_exiting, 1, tmp_path)
    assert cache.absent([(1, 2), (1, 3)]) == [(1, 3)]


SAMPLINGS = dict(
    tiles=lambda mix: BatchSampler(mmext.TileSampler(mix, seed=0), 2, False),
    default=lambda mix: BatchSampler(DefaultSampler(mix, seed=0), 2, False),
    planned=lambda mix: mmext.MultiDataAspectRatioBatchSampler(
        mmext.MultiDataSampler(mix, [1, 3], seed=0), [2, 4]
    ),
)


@pytest.mark.parametrize('sampling', SAMPLINGS.values(), ids=SAMPLINGS)
def test_each_dataset_hears_its_own_draws_through_wrappers(remote, sampling):
    parts, heard = [remote(indices=10), remote(indices=range(20, 64, 2))], {}
    for number, part in enumerate(parts):
        part.expect = lambda draws, share, n=number: heard.update({n: (draws.tolist(), share)})
    with as_rank(1, 2):
        batches = sampling(
            ConcatDataset([dict(type=RepeatDataset, dataset=parts[0], times=3), parts[1]])
        )
    draws = np.concatenate(list(Epochs(batches, by_epoch=True).batches(3)))
    own = [draws[draws < 30] % 10, draws[draws >= 30] - 30]
    assert heard == {n: (own[n].tolist(), len(own[n]) / len(draws)) for n in (0, 1)}


def test_local_scenes_that_do_not_fit_are_decoded_ahead_with_the_same_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(os, 'sched_getaffinity', lambda _: {0, 1})
    options = dict(tiled=True, compress='deflate', zlevel=1)
    truth = [write_scene(tmp_path / f'{n}.tif', 3000, 3000, 1, seed=n, **options) for n in range(3)]
    dataset = tiles(tmp_path, tile_size=400, overlap=50, cache=dict(size='13MiB'))
    jobs, add = [], prefetch_threads().add
    monkeypatch.setattr(prefetch_threads(), 'add', lambda *args: jobs.extend(args[1]) or add(*args))
    for index in mmext.TileSampler(dataset, seed=0):
        sample = dataset[index]
        scene = truth[int(sample['img_path'][-5])]
        np.testing.assert_array_equal(sample['img'], cut(scene, sample['window']))
    assert len(jobs) > 20 and dataset.cache_counters()['misses'] < 1.5 * 3 * 36
