"""Files of one date and grid are one surface: its pixels, labels, ground and scores."""

import pickle
import shutil
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
import torch
from rasterio import Affine
from shapely import Point, box

import mmext
from mmext.adapter.ground_hook import TrainedGround
from mmext.adapter.trained_imagery import TrainedImagery
from mmext.autoconfig.label_stats import Targets
from mmext.autoconfig.plan import TrainingPlan
from mmext.engine.recovery.sample_guard import try_to_load
from mmext.geo.cache.reader import SceneReader
from mmext.geo.io.band_stack import describe_scene
from mmext.geo.io.resample import resampled, with_size
from mmext.geo.io.surface import pieces_of
from mmext.geo.io.view import View
from mmext.geo.labels.label_file import LabelOptions
from mmext.geo.stitching.mosaics import find_surfaces, mosaics
from tests.support.ranks import wait_until
from tests.support.runs import build
from tests.support.scenes import (
    PIPELINE,
    TRANSFORM,
    cut,
    mosaic,
    tiles,
    write_coco,
    write_labels,
    write_scene,
)
from tests.support.spots import config_for, no_weights, orchard, painted, write_part
from tests.support.tile_runs import tile_config

from .test_ground import part, windows_of
from .test_split import ground_of


def cut_up(folder, pixels, cols, rows, overlap=0, name='{x}_{y}.tif', **profile):
    """Returns each piece's frame by its stem."""
    frames = {}
    for (top, bottom), (left, right) in product(pairwise(rows), pairwise(cols)):
        right, bottom = min(right + overlap, cols[-1]), min(bottom + overlap, rows[-1])
        path = folder / name.format(x=left, y=top)
        write_part(path, pixels, left, top, right - left, bottom - top, **profile)
        frames[path.stem] = box(left, top, right, bottom)
    return frames


def chip(path, col, row, value=1, side=32, dtype='uint8', **profile):
    pixels = np.broadcast_to(value, (side, side, 1)).astype(dtype)
    place = dict(transform=TRANSFORM * Affine.translation(col, row))
    write_scene(path, pixels=pixels, **place | profile)


def surfaces(scenes):
    return [surface.scene for surface in find_surfaces(scenes)]


def surfaces_in(folder, pattern='*.tif', **view):
    return surfaces([describe_scene(str(p), View(**view)) for p in sorted(folder.glob(pattern))])


def names(scenes):
    return sorted(sorted(Path(s.path).stem for s in pieces_of(scene).scenes) for scene in scenes)


def read(scene):
    return SceneReader(scene).read((0, 0, scene.grid.width, scene.grid.height))


def objects_in(dataset):
    return sorted(dataset._index.object_boxes.tolist())


@pytest.fixture
def pixels(tmp_path):
    """Of whole.tif, and of its uneven pieces in pieces/."""
    pixels = write_scene(tmp_path / 'whole.tif', 301, 203)
    cut_up(tmp_path / 'pieces', pixels, (0, 101, 190, 301), (0, 77, 203))
    return pixels[..., ::-1]


@pytest.mark.parametrize('cache', [None, dict(size=0)])
@pytest.mark.parametrize('overlap', [0, 9])
def test_pieces_give_the_tiles_of_their_scene(tmp_path, overlap, cache):
    pixels = write_scene(tmp_path / 'whole.tif', 301, 203)
    frames = cut_up(tmp_path / 'pieces', pixels, (0, 101, 190, 301), (0, 77, 203), overlap)
    write_labels(tmp_path / 'trees.json', [Point(100, 80).buffer(20), box(180, 5, 310, 30)])
    options = dict(ann_file='trees.json', overlap=16, cache=cache)
    whole, pieces = (tiles(tmp_path, scenes, **options) for scenes in ('whole.tif', 'pieces/*'))
    assert len(whole) == len(pieces) == 6
    for one, other in ((whole[n], pieces[n]) for n in range(6)):
        assert np.array_equal(one['img'], other['img']) and one['window'] == other['window']
        assert [i['bbox'] for i in one['instances']] == [i['bbox'] for i in other['instances']]
        (col, row, width, height), stem = other['window'], Path(other['img_path']).stem
        tile = box(col, row, col + width, row + height)
        assert (frames[stem] & tile).area == max((f & tile).area for f in frames.values())
    assert len(tiles(tmp_path, 'pieces/*', mosaic=False).readers) == 6


@pytest.mark.parametrize(
    ('view', 'least'),
    [
        (dict(resolution=1), 1),  # Every centre lies on a border of the files' pixels.
        (dict(gsd=1), 1),
        (dict(gsd=0.2), 0.97),  # Along a seam, a pixel is blended from one file only.
        (dict(crs='EPSG:4326'), 0.999),
        (dict(crs='EPSG:32612', resampling='bilinear'), 0.97),
        (dict(crs='EPSG:32612', gsd=1.2), 0.96),
    ],
)
def test_pieces_are_warped_as_their_scene(tmp_path, pixels, view, least):
    (whole,), (surface,) = (surfaces_in(tmp_path, p, **view) for p in ('*.tif', 'pieces/*'))
    assert surface.grid == whole.grid
    small = with_size(whole.grid, 90, 70)
    for one, other, share in (
        (whole, surface, 0.97 if view == dict(gsd=1) else least),
        (resampled(whole, small), resampled(surface, small), 0.94),
    ):
        ours, theirs = read(one), read(other)
        assert (ours == theirs).all(axis=2).mean() >= share
        inner = shapely.contains_xy(
            shapely.MultiPoint(np.argwhere(ours.any(axis=2))).convex_hull.buffer(-2),
            *np.indices(ours.shape[:2]),
        )
        assert theirs.any(axis=2)[inner].all()  # No seam shows as nodata.


def test_files_for_each_band_are_joined(tmp_path):
    pixels = np.random.default_rng(0).integers(1, 9000, (64, 128, 2), np.uint16)
    for number in range(2):
        name = f'{{x}}_B{number}.tif'
        cut_up(tmp_path, pixels[..., number : number + 1], (0, 64, 128), (0, 64), name=name)
    dataset = tiles(tmp_path, '*_{band}.tif', bands=['B0', 'B1'], tile_size=48)
    assert len(dataset.readers) == 1 and np.array_equal(mosaic(dataset), pixels)


@pytest.mark.parametrize(
    ('col', 'row', 'options', 'is_joined'),
    [
        (32, 0, {}, True),
        (32.15, 31, {}, True),
        (28, 28, {}, True),
        (32, 0, dict(nodata=9), True),
        (32.3, 0, {}, False),
        (33, 0, {}, False),
        (32, 32, {}, False),
        (0, 0, {}, False),
        (12, 0, {}, False),  # Another picture of much of the same ground.
        (32, 0, dict(dtype='uint16'), False),
        (32, 0, dict(crs='EPSG:32612'), False),
        (32, 0, dict(transform=TRANSFORM * Affine(1.02, 0, 32, 0, 1, 0)), False),
    ],
)
def test_what_is_joined(tmp_path, col, row, options, is_joined):
    chip(tmp_path / 'a.tif', 0, 0)
    chip(tmp_path / 'b.tif', col, row, 2, **options)
    assert len(surfaces_in(tmp_path)) == 2 - is_joined


def test_errors_do_not_add_up_along_a_row(tmp_path):
    for number in range(6):
        chip(tmp_path / f'{number}.tif', 32.08 * number, 0)
    assert names(surfaces_in(tmp_path)) == [['0', '1', '2'], ['3', '4', '5']]


def test_dates_stay_apart_and_chips_of_one_picture_do_not(tmp_path):
    for year in (2019, 2021):
        pixels = np.random.default_rng(year).integers(1, 255, (32, 70, 1), np.uint8)
        for col in (0, 32, 38):
            write_part(tmp_path / f'{year}_{col}.tif', pixels, col, 0, 32, 32)
    expected = [[f'{year}_{col}' for col in (0, 32, 38)] for year in (2019, 2021)]
    assert names(surfaces_in(tmp_path)) == expected


@pytest.mark.parametrize(
    'shift', [(16, 16), (14, 18), (16, 0), (10, 10), (5, 25), (3, 29), (29, 0)]
)
def test_dates_on_shifted_grids_are_two_surfaces(tmp_path, shift):
    for year, (x, y) in ((2019, (0, 0)), (2023, shift)):
        pixels = np.random.default_rng(year).integers(1, 255, (160, 160, 1), np.uint8)
        for i, j in product(range(4), repeat=2):
            write_part(tmp_path / f'{year}/c{i}{j}.tif', pixels, x + 32 * i, y + 32 * j, 32, 32)
    found = surfaces_in(tmp_path, '*/*.tif')
    years = [[Path(s.path).parent.name for s in pieces_of(one).scenes] for one in found]
    assert years == [['2019'] * 16, ['2023'] * 16]


@pytest.mark.parametrize('step', [8, 16, 24, 29])
def test_chips_of_one_picture_join_at_any_overlap_but_not_a_stranger(tmp_path, step):
    pixels, other = np.random.default_rng(0).integers(1, 255, (2, 180, 180, 1), np.uint8)
    for i, j in product(range(5), repeat=2):
        write_part(tmp_path / f'c{i}{j}.tif', pixels, step * i, step * j, 32, 32)
    assert len(surfaces_in(tmp_path)) == 1
    write_part(tmp_path / 'x.tif', other, step + step // 2, step + step // 2, 32, 32)
    assert ['x'] in names(surfaces_in(tmp_path))


def test_buffers_with_other_pictures_are_joined(tmp_path):
    for number, (i, j) in enumerate(product(range(3), repeat=2), 1):
        chip(tmp_path / f'{number}.tif', 45 * i, 45 * j, number, side=50)
    assert len(surfaces_in(tmp_path)) == 1


def test_surfaces_of_two_dates_are_two_mosaics_however_little_they_share(tmp_path):
    for year, cols in ((2019, (0, 32, 64)), (2021, (64, 96, 128))):
        for col in cols:
            chip(tmp_path / f'{year}/{col}.tif', col, 0, year % 100)
    chip(tmp_path / '2019/off_the_grid.tif', -32.5, 0)
    found = surfaces_in(tmp_path, '*/*.tif')
    assert [len(scene.pieces) for scene in found] == [3, 0, 3] and mosaics(found) == [0, 0, 2]


def test_lone_scenes_are_as_without_mosaics(tmp_path, pixels):
    chip(tmp_path / 'pieces/z.tif', 900, 0, side=200)
    for name in 'xy':
        write_scene(tmp_path / f'pieces/{name}.tif', 40, 40, crs=None, transform=Affine.identity())

    def lone_tiles(dataset):
        infos = map(dataset.get_data_info, range(len(dataset)))
        facts = ((Path(i['img_path']).stem, i['img_id'], i['window']) for i in infos)
        return [fact for fact in facts if fact[0] in ('x', 'y', 'z')]

    joined, apart = (lone_tiles(tiles(tmp_path, 'pieces/*', mosaic=on)) for on in (True, False))
    assert joined == apart and len(joined) == 6


def test_a_surface_is_the_same_in_any_folder_and_order(tmp_path, pixels):
    shutil.copytree(tmp_path / 'pieces', tmp_path / 'deep/copy')
    (here,), paths = surfaces_in(tmp_path / 'pieces'), sorted((tmp_path / 'deep/copy').iterdir())
    (there,) = surfaces([describe_scene(str(path), View()) for path in paths[::-1]])
    assert here.id == there.id and here.version != there.version


@pytest.mark.parametrize('collar', ['nodata', 'mask', 'black', 'white', 'noise'])
@pytest.mark.parametrize('order', ['ab', 'ba'])
def test_a_valid_pixel_beats_a_collar(tmp_path, collar, order):
    value = dict(nodata=7, mask=7, black=0, white=255, noise=3)[collar]
    width = 3 if collar == 'noise' else 8  # Noise is told only by being nearer its file's edge.
    edged = np.full((32, 32, 1), 50)
    edged[:, -width:] = value
    first, second = (tmp_path / f'{name}.tif' for name in order)
    chip(first, 0, 0, edged, nodata=7 if collar == 'nodata' else None)
    chip(second, 24, 0, 50)
    if collar == 'mask':
        with rasterio.open(first, 'r+') as raster:
            raster.write_mask(edged[..., 0] == 50)
    (surface,) = surfaces_in(tmp_path)
    assert (read(surface) == 50).all()
    assert SceneReader(surface).valid_pixels((0, 0, 56, 32)) is None


def test_a_diagonal_strip_has_tiles_only_on_its_pieces(tmp_path, monkeypatch):
    for number in range(40):
        chip(tmp_path / f'{number:02}.tif', 32 * number, 16 * number, number + 1, dtype='uint16')
    monkeypatch.setattr('mmext.geo.indexing.MAX_TILES', 100)  # Its bounds hold 840.
    pipeline = [mmext.LoadRasterTile(), mmext.RescaleBands()]
    dataset = tiles(tmp_path, tile_size=32, random_windows=True, pipeline=pipeline)
    reader = dataset.readers[0]
    assert len(dataset) == 61 and dataset.decoded_bytes == 40 * 32 * 32 * 2
    samples = [dataset[n] for n in range(len(dataset)) for _ in range(5)]
    assert all(reader.has_valid_pixel(sample['window']) for sample in samples)
    assert len({sample['img'].max() for sample in samples}) > 30
    assert np.array_equal(reader.valid_pixels((0, 0, 64, 48)), read(reader.scene)[:48, :64, 0] > 0)
    assert sum(area.area for _, area in dataset.covered()) == 40 * 32 * 32


def test_a_worker_loads_only_the_pieces_that_it_reads(tmp_path, pixels):
    dataset = pickle.loads(pickle.dumps(tiles(tmp_path, 'pieces/*', tile_size=64)))
    assert np.array_equal(dataset[1]['img'], cut(pixels, (64, 0, 64, 64)))
    assert len(dataset.readers[0].scene.pieces.scenes._loaded) == 2


def test_a_damaged_piece_is_named_and_spoils_only_its_tiles(tmp_path, pixels):
    dataset = tiles(tmp_path, 'pieces/*', tile_size=64)
    (tmp_path / 'pieces/190_77.tif').write_bytes(b'II*\0')
    assert dataset[0]['img'].all()
    index = windows_of(dataset).index((128, 128, 64, 64))  # Two of its columns are in that file.
    failure = try_to_load(dataset, index)
    assert dataset.get_data_info(index)['img_path'].endswith('101_77.tif')
    assert failure.file.endswith('190_77.tif') and '190_77.tif: cannot read' in failure.traceback


def test_remote_pieces_are_read_ahead(tmp_path, pixels, server):
    urls = [f'http://127.0.0.1:{server.port}/pieces/{p.name}' for p in tmp_path.glob('pieces/*')]
    dataset = tiles(tmp_path, urls, tile_size=64)
    dataset.expect(np.arange(len(dataset)), 1)
    dataset[0]
    reader = dataset.readers[0]
    parts = reader.file_parts((0, 0, 301, 203))
    wait_until(lambda: not any(part.reader.absent_blocks(part.window) for part in parts))
    server.forget()
    assert np.array_equal(mosaic(dataset), pixels) and not server.requests()


@pytest.mark.parametrize('form', ['shared', 'whole', 'cut', 'coco'])
@pytest.mark.parametrize('overlap', [0, 10])
def test_an_object_in_several_pieces_is_one(tmp_path, form, overlap):
    trees = [
        box(90, 10, 125, 30),
        box(80, 60, 120, 100),
        box(20, 20, 40, 40),
        box(91, 140, 99, 150),
    ]
    trees += [box(101, 110, 109, 120), Point(30, 80).buffer(15) if form != 'coco' else trees[2]]
    trees = list(dict.fromkeys(trees))
    frames = cut_up(tmp_path, painted({}, 200, 160), (0, 100, 200), (0, 80, 160), overlap)
    write_labels(tmp_path / 'trees.json', trees)
    annotations = []
    for number, (stem, frame) in enumerate(frames.items(), 1):
        own = [tree if form == 'whole' else tree & frame for tree in trees if (tree & frame).area]
        write_labels(tmp_path / f'{stem}.json', own)
        for left, top, right, bottom in shapely.bounds(own).tolist():
            corner = left - frame.bounds[0], top - frame.bounds[1]
            annotations.append(dict(image_id=number, bbox=[*corner, right - left, bottom - top]))
    write_coco(tmp_path / 'coco.json', [f'{stem}.tif' for stem in frames], annotations)
    ann_file = dict(shared='trees.json', coco='coco.json').get(form, '{stem}.json')
    dataset = tiles(tmp_path, ann_file=ann_file, tile_size=256)
    assert objects_in(dataset) == sorted(shapely.bounds(trees).tolist())
    rings = [np.reshape(ring, (-1, 2)) for i in dataset[0]['instances'] for ring in i['mask']]
    areas = sorted(shapely.Polygon(ring).area for ring in rings)
    assert areas == pytest.approx(sorted(shapely.area(trees)), 1e-3)


def test_neighbours_across_a_seam_stay_two(tmp_path):
    cut_up(tmp_path, painted({}, 200, 100), (0, 100, 200), (0, 100))
    slants = [[(80, 50), (100, 50), (80, 90)], [(100, 90), (120, 90), (120, 50)]]
    for stem, x, slant in zip(('0_0', '100_0'), (96, 104), slants, strict=True):
        write_labels(tmp_path / f'{stem}.json', [Point(x, 20), shapely.Polygon(slant)])
    assert len(objects_in(tiles(tmp_path, ann_file='{stem}.json', point_size=24))) == 4
    write_labels(tmp_path / 'row.json', [box(80, 10, 100, 30), box(100, 10, 120, 30)])
    assert len(objects_in(tiles(tmp_path, ann_file='row.json'))) == 2


@pytest.mark.parametrize('is_turned', [False, True])
@pytest.mark.parametrize(
    'rings',
    [
        [[(100, 20), (114, 5), (127, 20), (114, 35)], [(129, 22), (143, 7), (157, 22), (143, 37)]],
        [
            [(100, 20), (116, 5), (132, 20), (116, 35)],
            [(128.5, 27), (143, 13), (158, 27), (143, 42)],
        ],
        [
            [(100, 10), (106, 10), (156, 60), (150, 60)],
            [(100, 20), (106, 20), (156, 70), (150, 70)],
        ],
    ],
)
def test_outlines_are_joined_by_where_they_meet_the_seam(tmp_path, rings, is_turned):
    order = -1 if is_turned else 1
    shapes = shapely.polygons(np.array(rings)[..., ::order])
    frames = cut_up(tmp_path, painted({}, 256, 256), *((0, 128, 256), (0, 256))[::order])
    for stem, frame in frames.items():
        write_labels(tmp_path / f'{stem}.json', [own for s in shapes if (own := s & frame).area])
    assert objects_in(tiles(tmp_path, ann_file='{stem}.json')) == sorted(
        shapely.bounds(shapes).tolist()
    )


@pytest.mark.parametrize('has_left', [False, True])
def test_a_label_under_another_picture_is_ignored(tmp_path, has_left):
    cars = {(10, 10, 20, 20): 200, (90, 40, 98, 50): 200}
    write_part(tmp_path / 'a.tif', painted(cars, 200, 100), 0, 0, 100, 100)
    write_part(tmp_path / 'b.tif', painted({} if has_left else cars, 200, 100), 70, 0, 100, 100)
    write_labels(tmp_path / 'a.json', [box(*car) for car in cars])
    write_labels(tmp_path / 'b.json', [])
    (sample,) = dataset = tiles(tmp_path, ann_file='{stem}.json', tile_size=256)
    assert ("ignored 1 labels that another file's picture" in dataset.summary()[0]) == has_left
    assert (sample['img'][45, 94] == 1) == has_left
    assert [instance['ignore_flag'] for instance in sample['instances']] == [0, has_left]


@pytest.mark.parametrize('labels', ['{stem}.json', 'coco.json', 'trees.csv'])
def test_files_without_labels_are_not_taught_as_background(tmp_path, labels):
    for number in range(4):
        chip(tmp_path / f'{number}.tif', 32 * number, 0, number + 1)
    for number in (1, 2):
        write_labels(tmp_path / f'{number}.json', [box(32 * number + 4, 4, 32 * number + 9, 9)])
    write_coco(tmp_path / 'coco.json', ['1.tif', '2.tif'], [dict(bbox=[4, 4, 5, 5])])
    rows = 'image_path,xmin,ymin,xmax,ymax', '1.tif,4,4,9,9', '2.tif,4,4,9,9'
    (tmp_path / 'trees.csv').write_text('\n'.join(rows))
    (sample,) = tiles(tmp_path, ann_file=labels, filter_cfg=dict(filter_empty_gt=True))
    assert np.unique(sample['img']).tolist() == [2, 3]


def test_init_counts_the_tiles_of_partly_labelled_files(tmp_path):
    frames = cut_up(tmp_path, painted({}, 600, 600), range(0, 601, 100), range(0, 601, 100))
    for stem in list(frames)[::2]:
        write_labels(tmp_path / f'{stem}.json', [frames[stem].buffer(-45)])
    files = [describe_scene(str(path), View()) for path in sorted(tmp_path.glob('*.tif'))]
    options = LabelOptions(None, False, None, None)
    targets = Targets.survey([str(tmp_path / '{stem}.json')], files, options, None)
    plan = TrainingPlan.make(files, targets, None, 128)
    dataset = tiles(tmp_path, ann_file='{stem}.json', tile_size=plan.tile_size)
    assert len(plan.per_tile) == len(dataset) and len(dataset.readers) == 6


@pytest.mark.parametrize(
    ('resize', 'options', 'scenes'),
    [
        (dict(type='mmdet.Resize', scale=(128, 128)), {}, 2),
        (dict(type='mmdet.FixShapeResize', width=128, height=128), {}, 2),
        (dict(type='RandomResize', scale=(128, 128), ratio_range=(1, 2)), {}, 2),
        (dict(type='RandomChoiceResize', scales=[(128, 128)]), {}, 2),
        (dict(type='mmdet.Resize', scale_factor=2.0), {}, 1),
        (dict(type='mmdet.Resize', scale=(128, 128)), dict(mosaic=True), 1),
        (dict(type='mmdet.Resize', scale=(128, 128)), dict(tile_size=32), 1),
    ],
)
def test_small_files_keep_their_scale(tmp_path, resize, options, scenes):
    for number in range(2):
        chip(tmp_path / f'{number}.tif', 32 * number, 0)
    dataset = tiles(tmp_path, pipeline=[mmext.LoadRasterTile(), resize], **options)
    assert len(dataset.readers) == scenes and len(dataset.summary()[1]) == scenes - 1


def test_a_wrapper_that_resizes_small_files_needs_a_word(tmp_path):
    for number in range(2):
        chip(tmp_path / f'{number}.tif', 32 * number, 0)

    def train(**options):
        config = tile_config(tmp_path, dict(options, bands=[1, 1, 1], pipeline=PIPELINE[:2]), None)
        pipeline = [dict(type='Resize', scale=(64, 64)), PIPELINE[2]]
        inner = config['train_dataloader']['dataset']
        wrapper = dict(type='MultiImageMixDataset', dataset=inner, pipeline=pipeline)
        config['train_dataloader']['dataset'] = wrapper
        return build(tmp_path / 'run', config).train()

    with pytest.raises(ValueError, match=r'MultiImageMixDataset resizes.*mosaic=False'):
        train()
    assert train(mosaic=False)


def test_an_object_in_a_gap_is_not_taught(tmp_path):
    cut_up(tmp_path, painted({}, 200, 200), (0, 100, 200), (0, 100, 200))
    (tmp_path / '100_100.tif').unlink()
    trees = [box(150, 150, 170, 170), box(80, 150, 110, 170), box(150, 96, 170, 130)]
    write_labels(tmp_path / 'trees.json', trees)
    dataset = tiles(tmp_path, ann_file='trees.json', tile_size=256)
    found = [(i['bbox'], i['ignore_flag']) for i in dataset[0]['instances']]
    assert found == [([80, 150, 100, 170], 0), ([150, 96, 170, 100], 1)]


@pytest.mark.parametrize('options', [dict(tile_size=48), dict(tile_size=512), dict(gsd=0.7)])
@pytest.mark.parametrize('cell', ['scene', 64])
def test_a_split_keeps_its_ground(tmp_path, options, cell):
    cut_up(tmp_path, painted({}, 480, 400), range(0, 481, 80), range(0, 401, 80))
    (train, val), (old_train, old_val) = (
        [part(tmp_path, name, cell=cell, mosaic=on, **options) for name in ('train', 'val')]
        for on in (True, False)
    )
    assert len(train.readers) == 1 and train.division == old_train.division
    for new, old, other in ((train, old_train, old_val), (val, old_val, old_train)):
        assert (ground_of(old) - ground_of(new)).buffer(-0.8).is_empty
        assert (ground_of(new) & ground_of(other)).buffer(-0.02).is_empty
    assert any(len(train.readers[0].file_parts(window)) > 1 for window in windows_of(train))
    (ground := TrainedGround()).add([train])
    assert ground.share_of([val])[0] < 1e-6 and ground.share_of([old_train])[0] > 0.97


@pytest.mark.parametrize('gsd', [None, 0.7])
def test_an_aoi_has_no_slivers_along_seams(tmp_path, pixels, gsd):
    write_labels(tmp_path / 'aoi.json', [box(-9, -9, 310, 150)])
    whole, pieces = (tiles(tmp_path, s, aoi='aoi.json', gsd=gsd) for s in ('*.tif', 'pieces/*'))
    assert windows_of(whole) == windows_of(pieces)
    for number, window in enumerate(windows_of(whole)):
        ours, theirs = (one._jitter.surveyed(number, window) for one in (whole, pieces))
        assert theirs.geom_type == 'Polygon' and (ours ^ theirs).buffer(-0.1).is_empty


def test_pieces_score_as_their_scene(tmp_path):
    trees = orchard(240)
    pixels = painted(trees, 240, 240)
    write_scene(tmp_path / 'a.tif', pixels=pixels)
    cut_up(tmp_path / 'pieces', pixels, (0, 55, 135, 240), (0, 95, 240))
    write_labels(tmp_path / 'trees.json', [box(*np.add(tree, 2)) for tree in list(trees)[4:]])

    def score(scenes):
        config = config_for(tmp_path, scenes=scenes, ann_file='trees.json', overlap=24)
        config['test_evaluator'] = [dict(type='SceneCocoMetric'), dict(type='SceneF1Metric')]
        return build(tmp_path / 'run', config | dict(load_from=str(no_weights(tmp_path)))).test()

    whole = score('a.tif')
    assert score('pieces/*') == whole and any(0.1 < figure < 0.9 for figure in whole.values())


@pytest.mark.parametrize('labels', ['all.json', '{stem}.json'])
@pytest.mark.parametrize('joined', ['none', 'some'])
def test_scenes_that_stay_apart_still_count_each_object_once(tmp_path, labels, joined):
    trees = {(50, 10, 75, 30): 200, (110, 40, 135, 75): 220, (20, 50, 40, 70): 180}
    pixels, shapes = painted(trees, 180, 120), shapely.box(*np.transpose(list(trees)))
    frames = cut_up(tmp_path, pixels, (0, 60, 120, 180), (0, 60, 120))
    write_part(tmp_path / '120_0.tif', pixels.astype(np.int16), 120, 0, 60, 60)
    write_labels(tmp_path / 'all.json', shapes)
    for stem, frame in frames.items():
        write_labels(tmp_path / f'{stem}.json', [own for t in shapes if (own := t & frame).area])
    options = dict(scenes='*.tif', ann_file=labels, overlap=24, mosaic=joined == 'some')
    config = config_for(tmp_path, **options) | dict(test_evaluator=dict(type='SceneF1Metric'))
    runner = build(tmp_path / 'run', config)
    figures = runner.test()
    assert len(runner.test_dataloader.dataset.readers) == (2 if joined == 'some' else 6)
    assert [figures[f'f1/{name}'] for name in ('hits', 'false_alarms', 'misses')] == [3, 0, 0]


@pytest.mark.parametrize(('most', 'figure'), [(2, 1), (1, 0.505)])
def test_detections_are_capped_for_each_file(tmp_path, most, figure):
    trees = {(x, 20, x + 10, 30): 200 for x in range(10, 180, 30)}
    cut_up(tmp_path, painted(trees, 180, 60), (0, 60, 120, 180), (0, 60))
    write_labels(tmp_path / 'trees.json', [box(*tree) for tree in trees])
    config = config_for(tmp_path, scenes='*.tif', ann_file='trees.json', overlap=24)
    config['test_evaluator']['max_per_scene'] = most
    assert build(tmp_path / 'run', config).test()['coco/bbox_mAP'] == figure


def test_a_sweep_decodes_few_pieces_twice(tmp_path):
    cut_up(tmp_path, painted({}, 1536, 1536), range(0, 1537, 128), range(0, 1537, 128))
    dataset = tiles(tmp_path, tile_size=100, cache=dict(size='1MiB'))  # Under half of it.
    for index in mmext.TileSampler(dataset, seed=0):
        dataset[index]
    assert 144 <= dataset.cache_counters()['misses'] < 1.4 * 144


def test_a_model_gets_the_stretch_that_it_was_trained_with(tmp_path):
    values = np.random.default_rng(0).integers(1, 1000, (64, 128, 1), np.uint16)
    values[:, 64:] *= 5
    write_scene(tmp_path / 'a.tif', pixels=values)
    cut_up(tmp_path / 'pieces', values, (0, 64, 128), (0, 64))

    def stretched(scenes, **options):
        pipeline = [mmext.LoadRasterTile(), mmext.RescaleBands()]
        return tiles(tmp_path, scenes, pipeline=pipeline, **options)

    def as_tested(meta):
        """A model that looks at its input, with this record."""
        config = config_for(tmp_path, scenes='pieces/*', ann_file='trees.json', tile_size=128)
        dataset = config['test_dataloader']['dataset']
        dataset['pipeline'] = [PIPELINE[0], dict(type='RescaleBands'), *PIPELINE[1:]]
        torch.save(dict(state_dict={}, meta=meta), tmp_path / 'model.pth')
        runner = build(tmp_path / 'run', config | dict(load_from=str(tmp_path / 'model.pth')))
        runner.test()
        return runner.test_dataloader.dataset[0]['inputs'].permute(1, 2, 0).numpy()

    write_labels(tmp_path / 'trees.json', [box(0, 0, 9, 9)])
    joined, apart = stretched('pieces/*'), stretched('pieces/*', mosaic=False)
    as_one, by_file = stretched('a.tif')[0]['img'], np.hstack([apart[0]['img'], apart[1]['img']])
    assert np.array_equal(joined[0]['img'], as_one) and not np.array_equal(as_one, by_file)
    for dataset, expected in ((joined, as_one), (apart, by_file)):
        TrainedImagery.measure([dataset]).put_into(meta := {})
        assert np.array_equal(as_tested(meta), expected)
    del meta['mmext_imagery']['by_file']
    meta['mmext_imagery']['version'] = 2
    assert np.array_equal(as_tested(meta), by_file)
    assert np.array_equal(as_tested({}), by_file)


def test_banepa_is_one_surface_with_each_building_once(real_data):
    root, options = real_data / 'banepa', dict(ann_file='buildings.geojson', tile_size=256)
    dataset = tiles(root, 'imagery/*.tif', **options)
    (scene,) = (reader.scene for reader in dataset.readers)
    assert (scene.grid.width, scene.grid.height, len(scene.pieces)) == (3072, 4096, 48)
    assert len(objects_in(dataset)) == 1466 and '1414 objects and the edges' in dataset.summary()[0]

    files, labels = list(scene.pieces.scenes), [str(root / 'buildings.geojson')]
    targets = Targets.survey(labels, files, LabelOptions(None, False, None, None), None)
    plan = TrainingPlan.make(files, targets, None, 128)
    split = dict(part='train', **plan.division.split.options)
    train = tiles(root, 'imagery/*.tif', split=split, **options | dict(tile_size=plan.train_tile))
    assert len(plan.division.per_tile) == len(train)
