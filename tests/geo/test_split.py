"""The split: no ground and no copy in both parts, and none that moves when scenes are added."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
import torch
from rasterio import Affine
from rasterio.transform import from_origin
from rasterio.warp import transform as convert
from shapely import box

from mmext.adapter.ground_hook import TrainedGround
from mmext.geo.io.geometry import reproject
from mmext.geo.io.surface import pieces_of
from tests.support.runs import build, log_text
from tests.support.scenes import (
    CRS,
    TRANSFORM,
    cut,
    on_map,
    tiles,
    write_labels,
    write_scene,
)
from tests.support.tile_runs import tile_config

from .test_ground import blank_scene, part, windows_of


def ground_of(dataset):
    """What its tiles show, in metres of the first scene's CRS."""
    shown = []
    for index in range(len(dataset)):
        info = dataset.get_data_info(index)
        (col, row, width, height), scene = info['window'], info['reader'].scene
        grid, files = scene.grid, pieces_of(scene).outline()
        area = on_map(box(col, row, col + width, row + height) & files, grid.transform)
        shown += list(reproject(np.array([area]), grid.crs, dataset.readers[0].scene.grid.crs))
    return shapely.union_all(shown)


@pytest.mark.parametrize('seed', range(4))
def test_split_shares_no_ground_between_years_zones_and_tilings(tmp_path, seed, log):
    rng = np.random.default_rng(seed)
    blank_scene(tmp_path / '2019.tif', 1500, 1300)
    shifted = TRANSFORM * Affine.translation(*rng.uniform(-500, 500, 2)) * Affine.scale(0.7)
    blank_scene(tmp_path / '2021.tif', 1700, 1700, transform=shifted)
    (x,), (y,) = convert(CRS, 'EPSG:32610', *zip(TRANSFORM * tuple(rng.uniform(0, 700, 2))))
    blank_scene(
        tmp_path / '2023.tif', 700, 700, crs='EPSG:32610', transform=from_origin(x, y, 0.6, 0.6)
    )
    for cell in (None, 64):
        train = ground_of(part(tmp_path, 'train', seed, cell=cell, tile_size=128))
        val = ground_of(part(tmp_path, 'val', seed, cell=cell, tile_size=200, overlap=50))
        assert (train & val).buffer(-0.02).is_empty  # Nothing as wide as a tenth of a pixel.
        everything = ground_of(tiles(tmp_path)).area
        assert (train | val).area > 0.92 * everything or (not cell and 'in neither part' in log())
    assert 0.12 < val.area / everything < 0.27


def test_tiles_of_a_split_keep_their_size_where_they_can(tmp_path):
    blank_scene(tmp_path / 'a.tif', 4000, 4000)
    train, val = (part(tmp_path, name, tile_size=256) for name in ('train', 'val'))
    for dataset in (train, val):
        assert np.mean([window[2:] == (256, 256) for window in windows_of(dataset)]) > 0.9
    assert (ground_of(train) & ground_of(val)).area == 0
    assert ground_of(val).area + ground_of(train).area > 0.98 * 2000**2


@pytest.mark.parametrize(
    ('crs', 'transform'),
    [
        ('EPSG:4326', from_origin(179.99, 60, 1e-5, 5e-6)),
        ('EPSG:3413', from_origin(-1500, 1500, 1, 1)),  # Around the pole.
        (CRS, TRANSFORM * Affine.rotation(35)),
        (None, from_origin(500, 900, 2, 2)),
    ],
)
def test_cells_are_found_anywhere(tmp_path, crs, transform):
    blank_scene(tmp_path / 'a.tif', 3000, 3000, crs=crs, transform=transform)
    shown = np.zeros((2, 3000, 3000), bool)
    for own, name in zip(shown, ('train', 'val'), strict=True):
        for window in windows_of(part(tmp_path, name)):
            cut(own, window)[...] = True
    assert not shown.all(axis=0).any() and shown[0].mean() > 0.55 and 0.08 < shown[1].mean() < 0.33


@pytest.mark.parametrize(
    ('side', 'step', 'cell'),
    [(128, 128, None), (200, 150, None), (2500, 2500, None), (300, 150, 64)],
)
def test_adding_scenes_moves_no_ground(tmp_path, side, step, cell, log):
    def add(numbers, scale=1):
        for n in numbers:
            place = (
                TRANSFORM * Affine.translation(n % 4 * step, n // 4 * step) * Affine.scale(scale)
            )
            blank_scene(tmp_path / f'{scale}_{n:02}.tif', side, side, transform=place)
        options = dict(cell=cell, tile_size=side // 2)
        return [ground_of(part(tmp_path, name, **options)) for name in ('train', 'val')]

    first = add(range(12 if side < 2000 else 2))
    for later in (add(range(12, 20 if side < 2000 else 14)), add([1], scale=1.5)):
        for old, new in zip(first, later[::-1], strict=True):
            assert old.area and (old & new).area < 1
    assert ('overlap too much' in log()) == (step == 150 and not cell)


def test_too_little_ground_is_still_divided_and_the_log_says_how_to_keep_that(tmp_path, log):
    blank_scene(tmp_path / 'a.tif', 900, 900)
    val = ground_of(part(tmp_path, 'val'))
    assert 0.13 < val.area / 450**2 < 0.27
    options = eval(f'dict({log().partition("is made with ")[2].partition(". Write")[0]})')
    blank_scene(tmp_path / 'b.tif', 900, 900, transform=TRANSFORM * Affine.translation(2000, 0))
    assert (ground_of(part(tmp_path, 'val', **options)) & on_map(box(0, 0, 900, 900))).equals(val)


def photograph(seed):
    rng = np.random.default_rng(seed)
    layers = (cv2.resize(rng.random((n, n, 3)), (160, 120)) for n in (3, 12, 40))
    return np.uint8(sum(layers) * 80)


def names_by_part(root, seed=0):
    datasets = (part(root, name, seed, scenes='*', tile_size=256) for name in ('train', 'val'))
    return [{Path(own[i]['img_path']).name for i in range(len(own))} for own in datasets]


def test_copies_of_a_photograph_stay_together(tmp_path):
    for n in range(15):
        photo = photograph(n)
        copies = {
            f'{n}_plot.png': photo,
            f'{n}_plot - Copy.png': photo[20:],  # These two are known by their names,
            f'{n}_plot_png.rf.{n:032x}.jpg': photo[:, 30:],
            f'{n}_seen again.jpg': np.rot90(photo[::-1]),  # and these by what they show.
            f'{n}_small and bright.jpg': cv2.resize(
                photo + 15, (96, 72), interpolation=cv2.INTER_AREA
            ),
        }
        for name, pixels in copies.items():
            cv2.imwrite(str(tmp_path / name), pixels)
    for seed in range(3):
        train, val = (
            {name.partition('_')[0] for name in own} for own in names_by_part(tmp_path, seed)
        )
        assert len(train) + len(val) == 15 and 0 < len(val) < 8


def test_frames_of_a_fixed_camera_are_no_copies_and_keep_their_parts(tmp_path):
    def add(numbers):
        for n in numbers:
            cv2.imwrite(str(tmp_path / f'{n}.png'), cv2.circle(photograph(0), (2 * n, 60), 1, 0))
        return names_by_part(tmp_path)

    first, later = add(range(40)), add(range(40, 70))
    assert 3 < len(first[1]) < 14 and first[0] <= later[0] and first[1] <= later[1]


@pytest.mark.parametrize('placed', [True, False])
def test_small_scenes_go_whole_and_only_the_seed_decides_which(tmp_path, placed):
    for n in range(10):
        place = dict(transform=TRANSFORM * Affine.translation(300 * n, 0))
        nowhere = dict(crs=None, transform=Affine.identity())
        blank_scene(tmp_path / f'one/{n}.tif', 128, 128, **(place if placed else nowhere))
    shutil.copytree(tmp_path / 'one', tmp_path / 'two')

    def names(dataset):
        assert set(windows_of(dataset)) == {(0, 0, 128, 128)}
        return {int(dataset.get_data_info(i)['img_path'][-5]) for i in range(len(dataset))}

    val = names(part(tmp_path / 'one', 'val'))
    # Checkpoints that users have were trained on the rest.
    assert val == ({0, 2, 9} if placed else {2, 4, 6})
    assert names(part(tmp_path / 'one', 'train')) == set(range(10)) - val
    assert names(part(tmp_path / 'two', 'val', scenes=[f'{n}.tif' for n in range(10)][::-1])) == val
    assert names(part(tmp_path / 'one', 'val', seed=2)) != val


def test_share_is_that_of_the_surveyed_ground(tmp_path):
    blank_scene(tmp_path / 'a.tif', 5000, 5000)
    write_labels(tmp_path / 'aoi.json', [area := box(3000, 3100, 3900, 3800)])
    shares = [
        (ground_of(part(tmp_path, name, aoi='aoi.json')) & on_map(area)).area / on_map(area).area
        for name in ('train', 'val')
    ]
    assert 0.13 < shares[1] < 0.27 and 0.95 < sum(shares) <= 1


@pytest.mark.parametrize(
    ('split', 'message'),
    [
        (dict(part='test'), 'must have a part'),
        (dict(part='val', share=0.2), 'may have val, seed and cell'),
        (dict(part='val', val=20), 'split.val=20 must be from 0 to 1'),
        (dict(part='val', val=0), 'leaves one part empty'),
        (dict(part='val', cell=0), 'split.cell=0 must be a number above 0'),
        ('val', 'must be a dict'),
    ],
)
def test_bad_split(tmp_path, split, message):
    with pytest.raises(ValueError, match=message):
        tiles(tmp_path, split=split)


def test_part_without_a_label_is_refused(tmp_path):
    blank_scene(tmp_path / 'a.tif', 900, 900)
    col, row, *_ = windows_of(part(tmp_path, 'train'))[0]
    write_labels(tmp_path / 'a.json', [box(col + 9, row + 9, col + 20, row + 20)])
    with pytest.raises(ValueError, match='lies in the val part of the split: try another'):
        part(tmp_path, 'val', ann_file='a.json')


@pytest.mark.parametrize('scored', [dict(part='train', val=0.25), None])
def test_run_whose_parts_overlap_is_refused(tmp_path, scored):
    write_scene(tmp_path / 'a.tif', 512, 512)
    write_labels(tmp_path / 'a.json', [box(x, y, x + 9, y + 9) for x in (9, 400) for y in (9, 400)])
    config = tile_config(tmp_path, dict(ann_file='a.json', split=dict(part='train', val=0.25)))
    config['val_dataloader']['dataset']['split'] = scored
    with pytest.raises(ValueError, match=r'training on .*a\.tif would see ground that is scored'):
        build(tmp_path, config).train()


@pytest.mark.parametrize('placed', [True, False])
def test_a_score_on_trained_ground_says_so(tmp_path, placed):
    def write(name, col, seed):
        place = dict(transform=TRANSFORM * Affine.translation(col, 0))
        nowhere = dict(crs=None, transform=Affine.identity())
        write_scene(tmp_path / name, 128, 64, seed=seed, **place if placed else nowhere)

    write('train/a.tif', 0, 0), write('train/b_tif.rf.0123456789.tif', 500, 1)
    write('again/copy.tif', 0, 0), write('again/b.tif', 500, 2), write('new/a.tif', 128, 3)
    (tmp_path / 'l.txt').write_text('0 0.5 0.5 0.2 0.2')
    for scene in tmp_path.glob('*/*.tif'):
        shutil.copy(tmp_path / 'l.txt', scene.with_suffix('.txt'))
    config = tile_config(tmp_path, dict(scenes='train', ann_file='{dir}/{stem}.txt'))
    config['default_hooks'] = dict(checkpoint=dict(type='CheckpointHook'))
    build(tmp_path / 'run', config).train()
    assert 'trained on 100.0% of the ground that they score' in log_text(tmp_path / 'run')

    def test(scenes, **options):
        config['test_dataloader']['dataset'].update(scenes=scenes, **options)
        folder, weights = tmp_path / '_'.join(['test', *scenes]), str(tmp_path / 'run/epoch_2.pth')
        return build(folder, dict(config, load_from=weights)).test(), log_text(folder)

    figures, text = test(['new'])
    assert 'trained_ground' not in figures and 'flatter' not in text
    figures, text = test(['again', 'new'])
    assert figures['trained_ground'] == 0.667 and 'trained_ground: 0.667' in text

    checkpoint = torch.load(tmp_path / 'run/epoch_2.pth', weights_only=False)
    del checkpoint['meta']['mmext_ground']
    torch.save(checkpoint, tmp_path / 'run/epoch_2.pth')
    _, text = test(['train', 'again', 'new'], split=dict(part='val'))
    assert 'when a split divided the ground otherwise' in text


@pytest.mark.parametrize('name', ['site{n}/ortho.png', 'survey_aug_{n:03}.png'])
def test_photographs_whose_names_are_alike_are_no_copies(tmp_path, name):
    for n in range(30):
        (path := tmp_path / name.format(n=n)).parent.mkdir(exist_ok=True)
        cv2.imwrite(str(path), photograph(n))
    assert 1 < len(part(tmp_path, 'val', cell='scene', scenes='**/*.png', tile_size=256)) < 13


def test_ground_outside_the_aoi_is_not_trained_ground(tmp_path):
    blank_scene(tmp_path / 'a.tif', 256, 128)
    write_labels(tmp_path / 'west.json', [box(0, 0, 150, 128)])
    write_labels(tmp_path / 'east.json', [box(160, 0, 256, 128)])
    (ground := TrainedGround()).add([tiles(tmp_path, aoi='west.json')])
    assert ground.share_of([tiles(tmp_path, aoi='east.json')])[0] == 0
    assert ground.share_of([tiles(tmp_path)])[0] == pytest.approx(150 / 256)


@pytest.mark.parametrize('cell', [None, 16])
def test_scenes_that_are_too_small_to_be_cut_go_whole(tmp_path, cell, log):
    for n in range(20):
        blank_scene(
            tmp_path / f'{n}.tif', 24, 24, transform=TRANSFORM * Affine.translation(24 * n, 0)
        )
    train, val = (ground_of(part(tmp_path, p, cell=cell)).area / 12**2 for p in ('train', 'val'))
    assert train + val == 20 and 1 < val < 8 and 'split' not in log().replace('of the split', '')
