"""``mmext init`` on land cover: the task, the classes, and a config that trains as it stands."""

import numpy as np
import pytest
import rasterio
from mmengine.config import Config
from mmengine.registry import DATASETS, MODELS, init_default_scope
from rasterio import Affine
from shapely import box

import mmext
from mmext.cli import main
from tests.support.cover import CLASSES, PALETTE, VALUES, write_classes, write_cover
from tests.support.projects import said, train_briefly
from tests.support.runs import log_text
from tests.support.scenes import TRANSFORM, class_pixels, cut, write_labels, write_scene

CELLS = [(x, y) for y in range(0, 256, 32) for x in range(0, 256, 32)]
KINDS = ['wheat', 'maize', 'fallow'] * 21 + ['wheat']


def init(*flags, labels='cover.tif'):
    return main(['init', 'scenes', '--labels', labels, '-o', 'c.py', '--no-pretrained', *flags])


def write_fields(root, side):
    write_cover(root, 256, 256)
    write_labels(root / 'fields.json', [box(x, y, x + side, y + side) for x, y in CELLS], KINDS)


def dataset_of(mode):
    config = Config.fromfile('c.py')
    init_default_scope(config.default_scope)
    return DATASETS.build(config[f'{mode}_dataloader'].dataset)


def masks_of(mode):
    dataset = dataset_of(mode)
    return [dataset[n]['data_samples'].gt_sem_seg.data[0].numpy() for n in range(len(dataset))]


@pytest.mark.slow
@pytest.mark.stack
def test_from_a_label_raster_on_16_bit_bands_to_a_map(tmp_path, capsys):
    classes = write_cover(tmp_path, 320, 256, piece=64, count=5, dtype='uint16')
    with rasterio.open('cover.tif', 'r+') as labels:
        labels.update_tags(
            1, **{f'CLASS_{v}': name for v, name in zip(VALUES, CLASSES, strict=True)}
        )
    assert init() == 0
    text = said(capsys)
    assert f'water ({100 * (classes == 0).mean():.3g}%)' in text and '-o map.tif' in text
    assert f'epochs of {-(-len(dataset_of("train")) // 4)} steps' in text
    checkpoint = train_briefly('train_cfg.max_epochs=12').replace('_2.', '_12.')
    assert float(log_text('work_dirs/c').rpartition('mIoU: ')[2].split()[0]) > 60
    assert main(['test', 'c.py', checkpoint, '--show-dir', 'shown']) == 0
    assert len(list(tmp_path.glob('shown/**/*.png'))) == len(dataset_of('test'))
    assert main(['predict', 'c.py', checkpoint, 'scenes', '-o', 'map.tif']) == 0
    with rasterio.open('map.tif') as result, rasterio.open('cover.tif') as labels:
        assert (
            result.transform == labels.transform and (result.read() == labels.read()).mean() > 0.75
        )
        assert [result.colormap(1)[value][:3] for value in VALUES] == PALETTE


def test_polygons_that_cover_the_ground_get_a_segmentor_and_a_word(tmp_path, capsys):
    write_fields(tmp_path, 31)
    assert init('--label-field', 'kind', labels='fields.json') == 0
    assert 'polygons cover 95% of the ground' in (text := said(capsys)) and '--task boxes' in text
    assert dataset_of('val').metainfo['classes'] == ('fallow', 'maize', 'wheat')
    assert set(np.unique(masks_of('val')[0])) == {0, 1, 2, 255}

    assert init('--label-field', 'kind', '--task', 'boxes', '--force', labels='fields.json') == 0
    assert 'give --task segment' in said(capsys) and Config.fromfile('c.py').model.type == 'GFL'


@pytest.mark.parametrize(
    ('flags', 'between'), [('--task segment', 0), ('--unlabelled ignore', 255)]
)
def test_ground_between_scattered_polygons(tmp_path, capsys, flags, between):
    write_fields(tmp_path, 16)
    assert init('--label-field', 'kind', labels='fields.json') == 0
    assert 'segment' not in said(capsys)
    assert init('--label-field', 'kind', '--force', *flags.split(), labels='fields.json') == 0
    pixels = np.concatenate([mask.ravel() for mask in masks_of('val')])
    assert 0.65 < (pixels == between).mean() < 0.85


def test_numbered_polygons_keep_their_codes(tmp_path):
    write_fields(tmp_path, 16)
    write_labels(tmp_path / 'codes.json', [box(x, y, x + 9, y + 9) for x, y in CELLS], [5, 23] * 32)
    assert init('--label-field', 'kind', '--task', 'segment', labels='codes.json') == 0
    metainfo = dataset_of('val').metainfo
    assert (metainfo['classes'], metainfo['values']) == (('background', '5', '23'), (0, 5, 23))


@pytest.mark.parametrize(
    'labels', ['scenes/*_mask.tif', '{dir}/{stem}_mask.tif', 'scenes/0_0_mask.tif']
)
def test_a_label_raster_among_the_imagery_is_no_scene_and_is_not_drawn_over(
    tmp_path, capsys, labels
):
    classes = write_cover(tmp_path, 256, 256)
    path = tmp_path / 'scenes/0_0_mask.tif'
    write_scene(path, pixels=np.uint8(PALETTE)[classes])
    assert init(labels=labels) == 0 and 'Scenes 1,' in said(capsys)
    assert (
        dataset_of('train').readers.files
        == 1
        == len(
            mmext.TileDataset(
                'scenes',
                'scenes/*_mask.tif',
                classes=CLASSES,
                values=dataset_of('val').metainfo['values'],
            ).readers
        )
    )
    before = path.read_bytes()
    assert main(['browse', 'c.py', '-o', str(path)]) == 2 and path.read_bytes() == before


@pytest.mark.parametrize(
    ('values', 'expected'),
    [
        ([(0, 1, 1), (0, 255, 255)], {0, 1}),
        ([(1, 2, 255)] * 2, {0, 1, 255}),
        ([(0, 127, 255)] * 2, {0, 1, 2}),
    ],
)
def test_what_255_means(tmp_path, values, expected):
    classes = write_cover(tmp_path, 256, 128, piece=128)
    for col, own in zip((0, 128), values, strict=True):
        pixels = np.uint8(own)[classes[:, col : col + 128, None]]
        write_scene(
            tmp_path / f'masks/0_{col}.tif',
            pixels=pixels,
            transform=TRANSFORM * Affine.translation(col, 0),
        )
    assert init(labels='masks') == 0
    assert {n for mask in masks_of('train') + masks_of('val') for n in np.unique(mask)} == expected


def test_a_subject_that_fills_its_photograph_is_still_an_object(tmp_path, capsys):
    for n in range(10):
        write_scene(
            tmp_path / f'scenes/{n}.png', 64, 64, seed=n, driver='PNG', crs=None, transform=None
        )
        (tmp_path / f'scenes/{n}.txt').write_text('0 0.5 0.5 0.9 0.9\n')
    assert init(labels='{dir}/{stem}.txt') == 0
    assert 'segment' not in said(capsys)


def test_a_rare_class_is_in_both_parts_of_the_split(tmp_path):
    classes = write_cover(tmp_path, 512, 384, piece=64) % 2
    for col, row in ((20, 20), (400, 90), (150, 340), (280, 210)):
        cut(classes, (col, row, 20, 20))[...] = 2
    write_classes(tmp_path / 'cover.tif', classes)
    assert init() == 0
    assert all(class_pixels(dataset_of(mode), 3)[2] for mode in ('train', 'val'))


def test_labels_of_a_coarser_grid_on_part_of_the_ground(tmp_path):
    classes = write_cover(tmp_path, 512, 256)
    coarse = TRANSFORM * Affine.scale(4)
    write_classes(tmp_path / 'cover.tif', classes[::4, :256:4], transform=coarse)
    assert init() == 0
    for mode in ('train', 'val'):
        assert all((mask != 255).any() for mask in masks_of(mode))


@pytest.mark.slow
@pytest.mark.stack
@pytest.mark.parametrize(
    'model',
    [
        'deeplabv3plus/deeplabv3plus_r18-d8_4xb2-80k_cityscapes-512x1024.py',
        'segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py',
    ],
    ids=lambda path: path.partition('/')[0],
)
def test_mmsegs_own_configs_take_the_bands_and_classes(tmp_path, model):
    write_cover(tmp_path, 192, 128, count=4)
    assert init('--model', f'mmseg::{model}') == 0
    train_briefly()
    assert 'mIoU: ' in log_text('work_dirs/c')
    built = MODELS.build(Config.fromfile('c.py').model)
    assert next(built.backbone.parameters()).shape[1] == 4 and built.num_classes == 3


@pytest.mark.parametrize(
    ('flags', 'labels', 'message'),
    [
        ('--task boxes', 'cover.tif', 'is a raster of classes, which has no objects'),
        ('--label-field kind', 'cover.tif', 'are for polygons'),
        ('', 'fields.json', 'give the attribute that has their class as --label-field'),
        ('--task boxes --unlabelled ignore', 'fields.json', '--unlabelled is for --task segment'),
        (
            '--task segment --model mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py',
            'fields.json',
            'is for --task boxes',
        ),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, capsys, flags, labels, message):
    write_fields(tmp_path, 32)
    assert init(*flags.split(), labels=labels) == 2
    assert message in said(capsys) and not (tmp_path / 'c.py').exists()


def test_a_second_round_keeps_the_classes_whatever_codes_the_new_labels_have(tmp_path, capsys):
    classes = write_cover(tmp_path, 256, 256, piece=128)
    names = {f'CLASS_{value}': name for value, name in zip(VALUES, CLASSES, strict=True)}
    with rasterio.open('cover.tif', 'r+') as labels:
        labels.update_tags(1, **names)
    held_out = min(tmp_path.glob('scenes/*.tif'))
    assert init('--val', str(held_out)) == 0
    assert (
        dataset_of('val').scene_paths() == [str(held_out)]
        and len(dataset_of('train').scene_paths()) == 3
    )
    train_briefly(epochs=1)
    assert main(['export', 'work_dirs/c', '-o', 'model.pth']) == 0
    for model, name in (['model.pth'], 'a.tif'), (['c.py', 'work_dirs/c/epoch_1.pth'], 'b.tif'):
        assert main(['predict', *model, 'scenes', '-o', name]) == 0
    assert (tmp_path / 'a.tif').read_bytes() == (tmp_path / 'b.tif').read_bytes()

    # The first class is gone, a new one has its code, and the other two have swapped theirs.
    write_scene(tmp_path / 'new.tif', pixels=np.array(VALUES, np.uint8)[classes][..., None])
    with rasterio.open('new.tif', 'r+') as labels:
        labels.update_tags(1, **dict(zip(names, ('ice', CLASSES[2], CLASSES[1]), strict=True)))
    assert init('--force', '--from', 'model.pth', labels='new.tif') == 0
    assert "The classes ['ice'] are new" in said(capsys)
    dataset = dataset_of('val')
    assert dataset.metainfo['classes'] == (*CLASSES, 'ice')
    assert dataset.metainfo['values'][1:] == (VALUES[2], VALUES[1], VALUES[0])
    tile = dataset.tile(0)
    assert set(np.unique(dataset.mask(tile))) <= {1, 2, 3, 255}
    train_briefly(epochs=1)

    assert main(['predict', 'model.pth', 'scenes', '-o', 'polygons.gpkg']) == 0
    assert init('--force', '--from', 'model.pth', labels='polygons.gpkg') == 0
    assert dataset_of('val').metainfo['classes'] == tuple(CLASSES)
    assert dataset_of('val').metainfo['values'] == tuple(VALUES)
