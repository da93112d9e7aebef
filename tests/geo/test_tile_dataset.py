"""TileDataset and TileSampler under plain PyTorch."""

import configparser
import json
import re
import shutil
import sys
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from itertools import chain, product
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from rasterio import Affine
from shapely import box
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

from mmext import TileDataset, TileSampler
from mmext.dist.env import free_port
from mmext.geo.cache.prefetch import prefetch_threads
from tests.support.ranks import ROOT, output_of, wait_until
from tests.support.scenes import CRS, TRANSFORM, cut, write_labels, write_scene

TILED = dict(tiled=True, blockxsize=512, blockysize=512)


def write_pair(root, name='a', side=192, images='images', col=0):
    """A pixel's class is the band that is bright."""
    truth = np.random.default_rng(col).integers(3, size=(side // 8,) * 2).repeat(8, 0).repeat(8, 1)
    pixels = (20 + 180 * (truth[..., None] == np.arange(4))).astype(np.uint8)
    place = dict(transform=TRANSFORM * Affine.translation(col, 0), **TILED)
    write_scene(root / images / f'{name}.tif', pixels=pixels, **place)
    truth[:5] = 9
    write_scene(root / f'cover/{name}.tif', pixels=np.uint8(truth[..., None]), nodata=9, **place)
    return pixels, np.where(truth == 9, 255, truth)


def tiles_in(root, labels='cover', **options):
    return TileDataset('images', labels, **dict(data_root=root, tile_size=64) | options)


@pytest.mark.parametrize('workers', [0, 1])
def test_a_batch_has_the_files_bands_and_values_and_says_where_it_is(tmp_path, workers):
    pixels, truth = write_pair(tmp_path)
    (batch,) = DataLoader(tiles_in(tmp_path), 9, num_workers=workers)
    assert list(batch) == ['image', 'mask', 'bounds', 'crs', 'window', 'path']
    assert (batch['image'].dtype, batch['mask'].dtype) == (torch.float32, torch.int64)
    for image, mask, window in zip(batch['image'], batch['mask'], batch['window'], strict=True):
        assert np.array_equal(image.permute(1, 2, 0), cut(pixels, window))
        assert np.array_equal(mask, cut(truth, window))
    assert batch['bounds'][5].tolist() == [400_064, 3_749_936, 400_096, 3_749_968]
    assert (batch['crs'][5], batch['path'][5]) == (CRS, str(tmp_path / 'images/a.tif'))

    options = dict(bands=[4, 1], dtype=torch.uint8, transforms=lambda sample: sample['image'])
    image = tiles_in(tmp_path, None, **options)[0]
    assert image.dtype == torch.uint8 and np.array_equal(image[1], pixels[:64, :64, 0])
    masks = [sample['mask'] for sample in tiles_in(tmp_path, ignore_index=-100, class_map={2: 300})]
    assert torch.stack(masks).unique().tolist() == [-100, 0, 1, 300]


class Negated(TileDataset):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return dict(sample, image=-sample['image'])


def test_workers_pass_over_no_code_of_the_user(tmp_path):
    def images(tiles, collate=None):
        (batch,) = DataLoader(tiles, 9, num_workers=1, collate_fn=collate, timeout=60)
        return batch['image'] if isinstance(batch, dict) else [one['image'] for one in batch]

    def transposed(samples):
        for sample in samples:
            sample['image'] = sample['image'].mT
        return default_collate(samples)

    write_pair(tmp_path)
    tiles = tiles_in(tmp_path)
    plain = images(tiles)
    assert torch.equal(images(Negated('images', data_root=tmp_path, tile_size=64)), -plain)
    assert torch.equal(images(tiles, lambda some: default_collate(some[::-1])), plain.flip(0))
    assert torch.equal(images(tiles, lambda some: default_collate(some[:4])), plain[:4])
    assert torch.equal(images(tiles, transposed), plain.mT)
    assert torch.equal(torch.stack(images(tiles, list)), plain)


def test_small_scenes_of_uint16_without_a_crs_are_stacked(tmp_path):
    for name, width in (('a', 50), ('b', 20)):
        place = dict(crs=None, transform=Affine.identity())
        write_scene(
            tmp_path / f'images/{name}.tif', pixels=np.uint16([[[60_000]] * width]), **place
        )
        write_scene(tmp_path / f'cover/{name}.tif', pixels=np.uint16([[[523]] * width]), **place)
    (batch,) = DataLoader(tiles_in(tmp_path), 2)
    assert batch['image'][1].tolist() == [[[60_000] * 20 + [0] * 30]]
    assert batch['mask'][1].tolist() == [[523] * 20 + [255] * 30]
    assert batch['crs'] == ['', ''] and batch['window'][1].tolist() == [0, 0, 20, 1]


def test_floats_that_would_spoil_a_model_are_zero(tmp_path):
    pixels = np.float32([[[np.nan], [np.inf], [-3.4e38], [0.5]]])
    write_scene(tmp_path / 'images/a.tif', pixels=pixels, nodata=-3.4e38)
    assert tiles_in(tmp_path, None)[0]['image'].tolist() == [[[0, 0, 0, 0.5]]]


def test_polygons_are_boxes_or_a_mask(tmp_path):
    write_pair(tmp_path)
    write_labels(tmp_path / 'a.json', [box(70, 10, 90, 40), box(100, 5, 130, 9)], ['oak', 'elm'])
    tiles = tiles_in(tmp_path, 'a.json', classes=('elm', 'oak'), label_field='kind')
    (batch,) = DataLoader(tiles, 9, collate_fn=TileDataset.collate)
    assert batch['image'].shape == (9, 4, 64, 64) and 'mask' not in batch
    assert batch['boxes'][1].tolist() == [[6, 10, 26, 40], [36, 5, 64, 9]]
    assert batch['labels'][1].tolist() == [1, 0] and batch['boxes'][2].shape == (0, 4)
    assert tiles_in(tmp_path, 'a.json')[1]['labels'].tolist() == [0, 0]
    for options in (dict(task='segment'), dict(classes=('background', 'tree'))):
        assert tiles_in(tmp_path, 'a.json', **options)[1]['mask'].sum() == 20 * 30 + 28 * 4


@pytest.mark.parametrize(
    ('options', 'problem'),
    [
        (dict(size=256), r"no option \['size'\].*'tile_size'"),
        (dict(task='boxes'), 'not a raster'),
        (dict(classes='tree'), 'tuple of names'),
        (dict(classes=('a', 'b', 'c'), ignore_index=0), "class 'a'"),
        (dict(labels='{stem}.png'), 'matches labels='),
        (dict(labels='binary.tif'), r'class_map=\{255: 1\}'),
        (dict(scenes=['binary.tif', 'images']), 'has 4 bands, and the first scene 1'),
        (dict(scenes='wide.tif', dtype=torch.uint8), 'cannot hold the uint16'),
    ],
)
def test_bad_input(tmp_path, options, problem):
    write_pair(tmp_path)
    write_scene(tmp_path / 'binary.tif', pixels=np.uint8([[[0], [255]]]))
    write_scene(tmp_path / 'wide.tif', dtype='uint16')
    with pytest.raises((ValueError, FileNotFoundError), match=problem):
        TileDataset(**dict(scenes='images', labels='cover', data_root=tmp_path) | options)


def test_parts_of_unlike_splits_are_refused_but_not_a_second_pair(tmp_path):
    write_pair(tmp_path, side=512)

    def part(name, seed):
        return tiles_in(tmp_path, split=dict(part=name, seed=seed, cell=32))

    kept = [part('train', 0)]
    with pytest.raises(ValueError, match='shares ground'):
        part('val', 1)
    kept += [part('val', 0), part('train', 1), part('train', 2), part('val', 1), part('val', 2)]
    part('train', 3)
    kept.append(part('val', 4))
    assert all('mask' in tiles[0] for tiles in kept[:-1])
    with pytest.raises(ValueError, match='shares ground'):
        kept[-1][0]


@pytest.mark.parametrize('part', ['train', 'val'])
@pytest.mark.parametrize('order', [1, -1])
def test_a_part_is_refused_beside_the_whole_until_that_is_deleted(tmp_path, part, order):
    write_pair(tmp_path, side=512)
    write_pair(tmp_path / 'far', side=512, col=2000)
    first, second = [dict(), dict(split=dict(part=part, cell=32))][::order]
    earlier = tiles_in(tmp_path, **first)
    with pytest.raises(ValueError, match=r'a\.tif .* only one of them has a split'):
        tiles_in(tmp_path, **second)
    assert 'mask' in tiles_in(tmp_path / 'far', **second)[0]
    assert 'image' in tiles_in(tmp_path, labels=None)[0]
    del earlier
    assert 'mask' in tiles_in(tmp_path, **second)[0]


def test_each_pass_is_an_epoch_until_one_is_set(tmp_path):
    write_pair(tmp_path)
    tiles = tiles_in(tmp_path, tile_size=32)
    sampler = TileSampler(tiles, seed=3)
    first, second = list(sampler), list(sampler)
    assert first != second and sorted(first) == sorted(second) == list(range(36))
    sampler.set_epoch(1)
    assert list(sampler) == list(sampler) == second
    orders = [list(torch.manual_seed(seed) and TileSampler(tiles)) for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize('persistent', [False, True])
def test_random_windows_differ_among_workers_and_epochs(tmp_path, persistent):
    write_pair(tmp_path)
    options = dict(sampler=[4] * 6, num_workers=2, persistent_workers=persistent, timeout=60)
    loader = DataLoader(tiles_in(tmp_path, random_windows=True), 3, **options)
    assert len({str(batch['window']) for _ in range(2) for batch in loader}) == 4


def test_a_sweep_decodes_imagery_and_masks_about_once(tmp_path):
    for number in range(6):
        write_pair(tmp_path, str(number), 1024, col=2000 * number)
    tiles = tiles_in(tmp_path, tile_size=256, cache=dict(size='8MiB'))
    wrapped = ConcatDataset([Subset(tiles, range(len(tiles)))])
    assert len(list(DataLoader(wrapped, sampler=TileSampler(wrapped, seed=0)))) == 96
    assert tiles.cache_counters()['misses'] <= 1.2 * 6 * 4 * 2


def test_remote_imagery_and_masks_are_read_ahead(tmp_path, server):
    write_pair(tmp_path, side=1024)
    urls = (f'http://127.0.0.1:{server.port}/{folder}/a.tif' for folder in ('images', 'cover'))
    tiles = TileDataset(*urls, tile_size=512)
    first, *rest = TileSampler(tiles, seed=0)
    tiles[first]
    wait_until(lambda: tiles.cache_counters()['misses'] == 8)
    prefetch_threads().stop()
    requests = server.requests()
    assert [tiles[index]['mask'].shape for index in rest] == [(512, 512)] * 3
    assert server.requests() == requests


@pytest.fixture(scope='module')
def bare_python(tmp_path_factory):
    """A command and its variables, for a Python that has only torch, mmext and the raster extra."""
    site, setup = tmp_path_factory.mktemp('site'), configparser.ConfigParser()
    setup.read(ROOT / 'setup.cfg')
    declared = setup['options']['install_requires'] + setup['options.extras_require']['raster']
    wanted, seen = list(map(Requirement, ['torch', *declared.split()])), set()
    modules = dict(pillow='PIL', pyyaml='yaml')
    for need in wanted:
        name = need.name.lower().replace('-', '_')
        if name in seen or (need.marker and not need.marker.evaluate(dict(extra=''))):
            continue
        seen.add(name)
        tops = {modules.get(name, name)}
        with suppress(metadata.PackageNotFoundError):  # conda leaves some out.
            package = metadata.distribution(need.name)
            wanted += map(Requirement, package.requires or ())
            tops |= {file.parts[0] for file in package.files or ()} - {'..', '__pycache__'}
        for folder, top in product((f for f in sys.path if f and Path(f).name != 'bin'), tops):
            for path in (*Path(folder).glob(top), *Path(folder).glob(f'{top}.*')):
                if not (site / path.name).exists():
                    (site / path.name).symlink_to(path)
    (site / 'mmext').symlink_to(ROOT / 'mmext')
    return [sys.executable, '-S'], dict(PYTHONPATH=site)


def trained(root, python, env, *arguments, launcher=()):
    write_pair(root)
    shutil.copy(ROOT / 'tests/support/plain_training.py', root)
    output_of(*python, *launcher, 'plain_training.py', *arguments, cwd=root, env=env)
    ranks = [json.loads(path.read_text()) for path in sorted(root.glob('?.json'))]
    assert len(ranks) == (1 if arguments[0] == 'alone' else 2)
    epochs = [[*chain(*shares)] for shares in zip(*(rank['epochs'] for rank in ranks), strict=True)]
    assert [(len(epoch), len(set(map(str, epoch)))) for epoch in epochs] == [(36, 36)] * 4
    assert len(set(map(str, epochs))) == 4
    # One block of imagery and one of mask were made, once for all processes.
    assert {(rank['cache'], rank['misses']) for rank in ranks} == {(ranks[0]['cache'], 2)}
    assert all(rank['losses'][-1] < 0.1 < rank['losses'][0] for rank in ranks)
    return ranks


@pytest.mark.parametrize(
    'arguments',
    [
        'alone fork',
        *(
            pytest.param(words, marks=pytest.mark.slow)
            for words in ('alone forkserver', 'ranks spawn', 'spawn fork', 'spawn-dataset fork')
        ),
    ],
)
def test_training_without_any_mm_package(tmp_path, bare_python, arguments):
    python, env = bare_python
    check = 'from importlib.util import find_spec; print(find_spec("mmengine"), find_spec("cv2"))'
    assert output_of(*python, '-c', check, env=env) == 'None None\n'
    launcher = []
    if 'ranks' in arguments:
        launcher = ['-m', 'torch.distributed.run', '--nproc-per-node=2', '--no-python']
        launcher += [f'--master-port={free_port()}', *python]
    ranks = trained(tmp_path, python, env, *arguments.split(), launcher=launcher)
    assert not any(rank['mm'] for rank in ranks)
    assert not Path(ranks[0]['cache']).exists()


@pytest.mark.slow
@pytest.mark.skipif(not find_spec('lightning'), reason='needs Lightning')
@pytest.mark.parametrize('strategy', ['ddp', 'ddp_spawn'])
def test_lightning(tmp_path, strategy):
    trained(tmp_path, [sys.executable], {}, strategy, 'fork')


@pytest.mark.parametrize('package', ['mmext', 'torchgeo'])
def test_the_code_of_the_page(tmp_path, monkeypatch, package):
    pytest.importorskip(package)
    write_pair(tmp_path, side=512, images='naip')
    if package == 'torchgeo':  # It would pass the nodata on as a class.
        write_scene(tmp_path / 'cover/a.tif', pixels=np.ones((512, 512, 1), np.uint8))
    monkeypatch.chdir(tmp_path)
    page = (ROOT / 'docs/dataloader.md').read_text()
    theirs, ours, loop = re.findall('```python\n(.*?)```', page, re.DOTALL)
    exec((ours if package == 'mmext' else theirs) + loop, names := dict(__name__=__name__))
    assert names['batch']['image'].shape == (4, 4, 256, 256) and names['loss'].isfinite()
