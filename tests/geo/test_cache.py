"""The cache, with real processes, real kills and a real /dev/shm."""

import os
import shutil
import signal
import stat
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from rasterio.env import get_gdal_config
from torch.utils.data import DataLoader

from mmext.core.sizes import KIB, MIB
from mmext.geo.cache import blocks as cache_module
from mmext.geo.cache import reader
from tests.support.ranks import context, run_ranks, started, wait_until
from tests.support.scenes import cut, mosaic, tiles, write_blank_scenes, write_scene

SMALL_BLOCKS = dict(tiled=True, blockxsize=256, blockysize=256, compress='deflate', zlevel=1)


def held(dataset):
    return dataset.readers[0].cache.path.stat().st_blocks * 512


def read_all(dataset):
    for index in range(len(dataset)):
        dataset[index]


@pytest.fixture
def scene(tmp_path):
    """Nine blocks of one channel: 2.1 MiB."""
    return write_scene(tmp_path / 'a.tif', 1500, 1500, count=1, **SMALL_BLOCKS)


def test_size_is_a_hard_bound(tmp_path, scene):
    dataset = tiles(tmp_path, cache=dict(size='600KiB'))
    np.testing.assert_array_equal(mosaic(dataset), scene)
    counters = dataset.cache_counters()
    assert 400 * KIB < held(dataset) <= 600 * KIB
    assert counters['evictions'] == counters['misses'] - 2 > 0


def test_no_more_is_taken_than_the_data_needs(tmp_path, scene):
    dataset = tiles(tmp_path, cache=dict(size='1GiB'))
    read_all(dataset)
    assert scene.nbytes <= held(dataset) < 1.05 * scene.nbytes
    counters = dataset.cache_counters()
    assert (counters['misses'], counters['evictions']) == (9, 0)
    assert counters['bytes'] == pytest.approx(scene.nbytes, abs=9 * 64)


def test_size_0_turns_it_off(tmp_path, scene):
    dataset = tiles(tmp_path, cache=dict(size=0, dir=tmp_path / 'cache'))
    np.testing.assert_array_equal(mosaic(dataset), scene)
    assert dataset.cache_counters() is None and not (tmp_path / 'cache').exists()


def test_datasets_share_one_cache_and_the_first_settings_win(tmp_path, scene, log):
    first = tiles(tmp_path, cache=dict(size='8MiB'))
    read_all(first)
    tiles(tmp_path)
    assert 'is not applied' not in log()
    second = tiles(tmp_path, tile_size=300, cache=dict(size='1GiB'))
    assert 'is not applied: a job has one cache, and the first dataset made it 8.0 MiB' in log()
    read_all(second)
    assert second.cache_counters()['misses'] == 9


def test_other_bands_are_other_blocks(tmp_path):
    pixels = write_scene(tmp_path / 'a.tif')
    views = [tiles(tmp_path, bands=[band]) for band in (1, 2)]
    np.testing.assert_array_equal(np.dstack([mosaic(view) for view in views]), pixels[..., :2])


def test_rewritten_scene_is_read_afresh(tmp_path, scene):
    old = tiles(tmp_path)
    read_all(old)
    new = write_scene(tmp_path / 'a.tif', 1500, 1500, count=1, seed=1, **SMALL_BLOCKS)
    np.testing.assert_array_equal(mosaic(tiles(tmp_path)), new)


def pixels_of(batch):
    return [(sample['window'], sample['img']) for sample in batch]


@pytest.mark.parametrize('method', ['fork', 'spawn'])
@pytest.mark.slow
def test_workers_share_it_and_epoch_2_is_warm(tmp_path, scene, method):
    dataset = tiles(tmp_path, tile_size=200, overlap=50)
    dataset[0]  # Leaves a file open, which forked workers must not use.
    options = dict(num_workers=2, collate_fn=pixels_of, timeout=90)
    for start in (method, 'fork'):
        for batch in DataLoader(dataset, 4, multiprocessing_context=start, **options):
            for window, image in batch:
                np.testing.assert_array_equal(image, cut(scene, window))
        assert dataset.cache_counters()['misses'] == 9
    assert dataset.cache_counters()['hits'] > 2 * len(dataset)


def test_forked_workers_count_in_rows_of_their_own(tmp_path, scene):
    dataset = tiles(tmp_path)

    def row_of_worker(_):
        return dataset.readers[0].cache._counters.row

    assert len(set(DataLoader(dataset, num_workers=2, collate_fn=row_of_worker))) == 2


def one_job(rank, root, stay=False):
    import torch.distributed as dist

    one_job.dataset = dataset = tiles(root, cache=dict(dir=root / 'cache'))
    read_all(dataset)
    if stay:
        (root / 'ready').touch()
        time.sleep(60)
    if dist.is_initialized():
        dist.barrier()
    path = dataset.readers[0].cache.path
    return path, stat.S_IMODE(path.stat().st_mode), dataset.cache_counters()['misses']


def test_ranks_share_a_private_file_that_is_gone_after_the_job(tmp_path, scene):
    first, second = run_ranks(one_job, 2, tmp_path)
    assert first == second and first[1:] == (0o600, 9)
    assert not list((tmp_path / 'cache').iterdir())


def test_a_running_job_is_left_alone_and_a_killed_one_is_cleared(tmp_path, scene):
    with started(one_job, 1, tmp_path, True):
        wait_until((tmp_path / 'ready').exists)
        (running,) = (tmp_path / 'cache').iterdir()
        ((path, _, misses),) = run_ranks(one_job, 1, tmp_path)
        assert path != running and misses == 9 and running.exists()
    assert running.exists()
    run_ranks(one_job, 1, tmp_path)
    assert not list((tmp_path / 'cache').iterdir())


def test_too_little_room_is_said_at_the_start(tmp_path):
    # 4 TB once decoded, and a few hundred bytes on disk.
    write_blank_scenes(tmp_path, 1, 2_000_000)
    size = shutil.disk_usage('/dev/shm').total + 2**30
    with pytest.raises(
        OSError, match=r'needs [\d.]+ GiB, but /dev/shm has only .* free.*shm-size.*cache\.dir'
    ):
        tiles(tmp_path, '*.vrt', tile_size=20_000, cache=dict(size=size))


def with_a_full_disk(rank, root):
    import resource

    dataset = tiles(root, cache=dict(size='8MiB'))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (700 * KIB, resource.RLIM_INFINITY))
    wholes = mosaic(dataset), mosaic(dataset)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    return wholes, held(dataset)


def test_writes_that_fail_later_cost_only_speed(tmp_path, scene):
    ((wholes, size),) = run_ranks(with_a_full_disk, 1, tmp_path)
    assert size <= 700 * KIB and all((whole == scene).all() for whole in wholes)


def test_open_files_and_gdals_cache_are_bounded(tmp_path):
    for number in range(12):
        write_scene(tmp_path / f'{number}.tif', 64, 64)
    read_all(tiles(tmp_path, cache=dict(max_open_files=3)))
    assert sum(str(tmp_path) in file.path for file in psutil.Process().open_files()) == 3
    assert get_gdal_config('GDAL_CACHEMAX') <= 8 * MIB


@pytest.mark.parametrize(
    ('name', 'layout'),
    [
        ('a.tif', dict(blockysize=1)),
        ('a.tif', dict(blockysize=100, compress='lzw')),
        ('a.tif', dict(tiled=True, blockxsize=112, blockysize=48)),
        ('a.tif', dict(tiled=True, blockxsize=1024, blockysize=1024, interleave='band')),
        ('a.tif', dict(blockysize=2100, compress='deflate', zlevel=1)),
        ('a.png', dict(driver='PNG', zlevel=1)),
    ],
)
def test_every_layout_is_decoded_once(tmp_path, monkeypatch, name, layout):
    pixels = write_scene(tmp_path / name, 1100, 2100, count=2, **layout)
    decoded, decode = [], reader.decode
    monkeypatch.setattr(reader, 'decode', lambda s, w, n: decoded.append(w) or decode(s, w, n))
    dataset = tiles(tmp_path, name, tile_size=400, overlap=100)
    for index in reversed(range(len(dataset))):
        sample = dataset[index]
        np.testing.assert_array_equal(sample['img'], cut(pixels, sample['window']))
    assert sum(width * height for *_, width, height in decoded) == 1100 * 2100
    if name == 'a.png' or layout.get('blockysize') == 2100:  # They can only be read from the top.
        assert decoded == sorted(decoded)


@pytest.mark.parametrize(
    ('name', 'layout'), [('a.tif', SMALL_BLOCKS), ('a.tif', {}), ('a.jpg', dict(driver='JPEG'))]
)
def test_truncated_scene_names_the_file_and_the_window(tmp_path, name, layout):
    write_scene(tmp_path / name, 1100, 1100, **layout)
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size * 3 // 4)
    dataset = tiles(tmp_path, name)
    if name == 'a.tif':
        dataset[0]  # So that the first failure is on a file that is open already.
    for _ in range(2):
        with pytest.raises(OSError, match=rf'{name}: cannot read the window .* = \(\d+, \d+, '):
            dataset[len(dataset) - 1]


def test_block_that_is_overwritten_during_the_copy_is_not_served(tmp_path):
    cache = cache_module.attach(tmp_path / 'ring', 64 * KIB)

    def fetch(number, target):
        block = np.full(30 * KIB, number, np.uint8)
        cache.fill([cache_module.Piece((1, number), block.shape, ..., target)], lambda _: block)
        return target

    class Overtaken(np.ndarray):
        laps = 1

        def __setitem__(self, where, values):
            for number in (2, 3, 4) * self.laps:
                fetch(number, np.empty(30 * KIB, np.uint8))
            self.laps = 0
            super().__setitem__(where, values)

    fetch(1, np.empty(30 * KIB, np.uint8))
    assert (np.asarray(fetch(1, np.empty(30 * KIB, np.uint8).view(Overtaken))) == 1).all()


def compare_forever(dataset, root, seed, progress):
    import rasterio

    truth = {str(p): rasterio.open(p).read().transpose(1, 2, 0) for p in root.glob('*.tif')}
    for index in np.random.default_rng(seed).integers(len(dataset), size=200_000):
        sample = dataset[index]
        if not np.array_equal(sample['img'], cut(truth[sample['img_path']], sample['window'])):
            Path(root, 'wrong').touch()
        progress[seed] += 1


@pytest.mark.slow
def test_stress_with_constant_eviction_and_random_kills(tmp_path):
    for number, (count, dtype) in enumerate([(1, 'uint8'), (2, 'uint8'), (1, 'uint16')]):
        write_scene(tmp_path / f'{number}.tif', 700, 600 + number, count, dtype, number, tiled=True)
    dataset = tiles(tmp_path, tile_size=300, overlap=200, cache=dict(size='1200KiB'))
    rng, kills = np.random.default_rng(0), 30
    progress = context.RawArray('q', kills + 4)
    workers = {}

    def start(seed):
        workers[seed] = context.Process(
            target=compare_forever, args=(dataset, tmp_path, seed, progress)
        )
        workers[seed].start()

    try:
        for seed in range(4):
            start(seed)
        for seed in range(4, kills + 4):
            victim = rng.choice(list(workers))
            goal = progress[victim] + rng.integers(1, 100)
            wait_until(lambda victim=victim, goal=goal: progress[victim] >= goal, 30)
            workers.pop(victim).kill()
            start(seed)
    finally:
        for worker in workers.values():
            worker.kill()
    assert not (tmp_path / 'wrong').exists()
    counters = dataset.cache_counters()
    assert counters['evictions'] > 500 and counters['hits'] > 500 and held(dataset) <= 1200 * KIB


def test_suspended_readers_hold_up_no_other_and_spoil_nothing_when_they_wake(tmp_path):
    for number in range(3):
        write_scene(tmp_path / f'{number}.tif', 700, 600 + number, 1, seed=number, tiled=True)
    dataset = tiles(tmp_path, tile_size=300, overlap=200, cache=dict(size='1000KiB'))
    progress, rng = context.RawArray('q', 3), np.random.default_rng(0)
    workers = [
        context.Process(target=compare_forever, args=(dataset, tmp_path, seed, progress))
        for seed in range(3)
    ]
    try:
        for worker in workers:
            worker.start()
        wait_until(lambda: all(progress))
        for free in rng.integers(3, size=40).tolist():
            others = [psutil.Process(w.pid) for w in workers if w is not workers[free]]
            for other in others:
                other.suspend()
            goal = progress[free] + 40
            # Less than the patience that ends a wait for a holder that does not show as suspended.
            wait_until(lambda free=free, goal=goal: progress[free] >= goal, 9)
            for other in others:
                other.resume()
            time.sleep(0.01)
    finally:
        for worker in workers:
            worker.kill()
    assert not (tmp_path / 'wrong').exists() and dataset.cache_counters()['evictions'] > 200


def fetch_block(cache, number, load=None):
    block, target = np.full(30 * KIB, number, np.uint8), np.empty(30 * KIB, np.uint8)
    cache.fill(
        [cache_module.Piece((1, number), block.shape, ..., target)], load or (lambda _: block)
    )
    return target


def stop_before_writing(cache):
    write = os.pwrite

    def stop_first(fd, data, offset):
        if len(data) > KIB:
            os.kill(os.getpid(), signal.SIGSTOP)
        return write(fd, data, offset)

    os.pwrite = stop_first
    fetch_block(cache, 99)


def test_others_write_around_a_writer_that_is_suspended_for_several_laps(tmp_path):
    cache = cache_module.attach(tmp_path / 'ring', 128 * KIB)
    writer = context.Process(target=stop_before_writing, args=(cache,))
    writer.start()
    try:
        wait_until(lambda: psutil.Process(writer.pid).status() == psutil.STATUS_STOPPED)
        for number in (99, *range(20)):
            assert (fetch_block(cache, number) == number).all()
        os.kill(writer.pid, signal.SIGCONT)
        writer.join(30)
    finally:
        writer.kill()
    for number in (17, 18, 19):
        assert (fetch_block(cache, number, load=pytest.fail) == number).all()
    assert (fetch_block(cache, 99) == 99).all() and writer.exitcode == 0
