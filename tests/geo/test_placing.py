"""Labels land on their own scene and their own pixels, and those that do not are counted."""

import json
import re
import shutil

import mmcv
import numpy as np
import pyogrio
import pytest
import shapely
from PIL import Image
from pycocotools import mask as coco_mask
from rasterio import Affine
from rasterio.warp import transform
from shapely import Point, Polygon, box

from tests.support.scenes import (
    CRS,
    mosaic,
    on_map,
    scene_boxes,
    tiles,
    write_coco,
    write_labels,
    write_scene,
)


def counts(dataset):
    return [len(dataset.get_data_info(i)['instances']) for i in range(len(dataset))]


@pytest.fixture
def years(tmp_path):
    for year in (2019, 2023, 2024):
        write_scene(tmp_path / f'{year}/a.tif', 64, 64, seed=year)

    def labelled(names, scenes='*/a.tif'):
        """The n-th name has n boxes."""
        boxes = [dict(image_id=n, bbox=[1, 1, 9, 9]) for n in (1, 2, 2) if n <= len(names)]
        write_coco(tmp_path / 'l.json', names, boxes)
        return tiles(tmp_path, scenes, ann_file='l.json')

    return labelled


@pytest.mark.parametrize(
    ('names', 'expected'),
    [
        (['2019/a.tif'], [1, 0, 0]),
        (['2023/a.tif', '2019/a.tif'], [2, 1, 0]),
        (['D:\\survey\\2024\\a.tif'], [0, 0, 1]),
        (['/elsewhere/2023/a.png'], [0, 1, 0]),
    ],
)
def test_scenes_of_one_name_in_several_folders(years, names, expected):
    assert counts(years(names)) == expected


def test_names_that_do_not_settle_it(years):
    with pytest.raises(ValueError, match=r"'a\.tif', which may be .*2019/a\.tif or .*2023/a\.tif"):
        years(['a.tif'])
    with pytest.raises(ValueError, match="several images named 'a'"):
        years(['x/a.tif', 'y/a.tif'], '2019/a.tif')
    with pytest.raises(
        ValueError, match=r"none of its 1 labels .* named like \['2019/a'\].*file_name"
    ):
        years(['2019/a.tif'], '2023/a.tif')
    assert counts(years(['exported/a.tif'], '2023/a.tif')) == [1]


def test_copy_of_an_image_has_its_labels_and_another_file_is_told_of(tmp_path, years, log):
    shutil.copytree(tmp_path / '2024', tmp_path / 'train')
    assert counts(years(['2024/a.tif'], 'train/a.tif')) == [1]
    assert 'no image' not in log()
    assert counts(years(['2024/a.tif'], ['2023/a.tif', '2024/a.tif'])) == [0, 1]
    assert re.search(r"no image for .*2023/a\.tif.* '2024/a\.tif'", log())
    assert '1 that their label file does not list' in log()


@pytest.mark.parametrize('written', ['Zu\u0308rich 1.tif', 'Zürich\xa01.tif', ' Zürich 1.tif '])
def test_coco_name_as_macos_or_a_spreadsheet_spells_it(tmp_path, written):
    write_scene(tmp_path / 'Zürich 1.tif', 64, 64)
    write_coco(tmp_path / 'l.json', [written], [dict(bbox=[1, 1, 9, 9])])
    assert counts(tiles(tmp_path, ann_file='l.json')) == [1]
    write_scene(tmp_path / written.rstrip(), 64, 64)
    write_coco(tmp_path / 'l.json', ['Zürich 1.tif'], [dict(bbox=[1, 1, 9, 9])])
    both = tiles(tmp_path, ['Zürich 1.tif', written.rstrip()], ann_file='l.json')
    assert counts(both) == [1, 0]


def test_coco_numbers_as_text(tmp_path):
    write_scene(tmp_path / 'a.tif', 100, 80)
    annotations = [
        dict(image_id=1, category_id='1', bbox=['1', '2', '3.5', '4'], iscrowd='0'),
        dict(image_id='1', category_id=1.0, bbox=[10, 10, 5, 5], iscrowd='1'),
        dict(
            image_id=1.0,
            bbox=[20, 20, 5, 5],
            iscrowd='false',
            segmentation=[['20', 20, 25, 20, 25, 25]],
        ),
    ]
    image = dict(id='1', file_name='a.tif', width='100', height=80.0)
    write_coco(tmp_path / 'l.json', [image], annotations)
    instances = tiles(tmp_path, ann_file='l.json').get_data_info(0)['instances']
    assert [(i['bbox'], i['ignore_flag']) for i in instances] == [
        ([1, 2, 4.5, 6], 0),
        ([10, 10, 15, 15], 1),
        ([20, 20, 25, 25], 0),
    ]


def test_coco_labels_that_are_dropped_are_counted(tmp_path, log):
    write_scene(tmp_path / 'a.tif', 100, 100)
    annotations = [
        dict(bbox=[1, 1, 9, 9], segmentation=[[1, 1, float('nan'), 1, 9, 9, 1, 9]]),
        dict(bbox=[500, 1, 9, 9]),
        dict(bbox=[1, 1, 9, 9], image_id=2),
        dict(bbox=[1, 1, 9, 9], image_id=77),
        dict(bbox=[1, None, 9, 9]),
    ]
    write_coco(tmp_path / 'l.json', ['a.tif', 'absent.tif'], annotations)
    assert scene_boxes(tiles(tmp_path, ann_file='l.json')).tolist() == [[1, 1, 10, 10]]
    assert '1 empty or unusable geometries; repaired 1 invalid ones; 2 labels lie outside' in log()
    assert "l.json: left out 1 labels whose image_id is not among the file's images" in log()


def test_two_coco_images_with_one_id(tmp_path):
    write_scene(tmp_path / 'a.tif', 64, 64)
    images = [dict(id=1, file_name='a.tif'), dict(id='1', file_name='b.tif')]
    write_coco(tmp_path / 'l.json', images, [dict(bbox=[1, 1, 9, 9])])
    with pytest.raises(ValueError, match=r"l\.json has two images with the id '1'"):
        tiles(tmp_path, ann_file='l.json')


@pytest.mark.parametrize('seed', range(5))
def test_run_lengths_give_pycocotools_mask(tmp_path, seed):
    from mmext.geo.targets.rle import coco_outline

    rng = np.random.default_rng(seed)
    bitmap = (rng.random((9, 11)) < 0.2 * (seed + 1)).repeat(7, 0).repeat(3, 1)
    rle = coco_mask.encode(np.asfortranarray(bitmap, np.uint8))
    outline = coco_outline(dict(rle, counts=rle['counts'].decode()))
    rows, cols = np.indices(bitmap.shape) + 0.5
    np.testing.assert_array_equal(shapely.contains_xy(outline, cols, rows), bitmap)
    assert outline.is_valid and outline.area == bitmap.sum()


@pytest.mark.parametrize('bad', [np.nan, np.inf])
def test_vertex_that_is_no_number(tmp_path, log, bad):
    write_scene(tmp_path / 'a.tif', 100, 100)
    ring = shapely.get_coordinates(on_map(box(40, 40, 60, 60)))
    with np.errstate(invalid='ignore'):
        shapes = [on_map(box(1, 1, 9, 9)), Polygon(np.insert(ring, 2, bad, axis=0))]
    wkb = shapely.to_wkb([*shapes, on_map(box(300, 1, 309, 9))])
    pyogrio.raw.write(str(tmp_path / 'l.gpkg'), wkb, [], [], crs=CRS, geometry_type='Polygon')
    assert scene_boxes(tiles(tmp_path, ann_file='l.gpkg')).tolist() == [[1, 1, 9, 9]]
    assert '1 empty or unusable geometries' in log() and '1 labels lie outside every scene' in log()


def photograph(path, orientation, width=700, height=560):
    stored = np.zeros((height, width, 3), np.uint8)
    stored[16:64, 32:128] = (250, 200, 150)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(path, exif=exif, quality=100, subsampling=0)


@pytest.mark.parametrize(
    ('name', 'orientation'), [*(('a.jpg', n) for n in range(1, 9)), ('a.png', 6), ('a.tif', 7)]
)
def test_photograph_is_turned_as_mmdet_turns_it(tmp_path, name, orientation):
    photograph(tmp_path / name, orientation)
    theirs = mmcv.imread(tmp_path / name)
    rows, cols = np.nonzero(theirs[..., 2] > 128)
    left, top, right, bottom = map(int, (cols.min(), rows.min(), cols.max() + 1, rows.max() + 1))
    image = dict(file_name=name, width=theirs.shape[1], height=theirs.shape[0])
    write_coco(
        tmp_path / 'coco.json', [image], [dict(bbox=[left, top, right - left, bottom - top])]
    )
    # A GIS shows the stored pixels, so labels that were drawn there are in those.
    write_labels(
        tmp_path / 'gis.json', [box(32, 16, 128, 64)], transform=Affine.identity(), crs=None
    )
    for size in ('8MiB', 0):
        ours = mosaic(tiles(tmp_path, name, tile_size=300, cache=dict(size=size)))
        np.testing.assert_allclose(ours, theirs, atol=2)
    for labels in ('coco.json', 'gis.json'):
        dataset = tiles(tmp_path, name, ann_file=labels, tile_size=700)
        assert scene_boxes(dataset).tolist() == [[left, top, right, bottom]]


def test_webp_is_turned_only_if_this_opencv_turns_it(tmp_path):
    photograph(tmp_path / 'a.webp', 3, 200, 100)
    ours = mosaic(tiles(tmp_path, 'a.webp'))
    np.testing.assert_allclose(ours, mmcv.imread(tmp_path / 'a.webp'), atol=2)


def test_labels_with_the_size_of_the_unturned_photograph(tmp_path):
    photograph(tmp_path / 'a.jpg', 6)
    image = dict(file_name='a.jpg', width=700, height=560)
    write_coco(tmp_path / 'l.json', [image], [dict(bbox=[1, 1, 9, 9])])
    with pytest.raises(ValueError, match=r'a\.jpg has \(560, 700\): its EXIF orientation turns it'):
        tiles(tmp_path, 'a.jpg', ann_file='l.json')


def test_turned_photograph_keeps_its_place_on_the_ground(tmp_path):
    photograph(tmp_path / 'a.jpg', 6)
    place = '<GeoTransform>400000, 0.5, 0, 3750000, 0, -0.5</GeoTransform>'
    (tmp_path / 'a.jpg.aux.xml').write_text(f'<PAMDataset><SRS>{CRS}</SRS>{place}</PAMDataset>')
    warped = mosaic(tiles(tmp_path, 'a.jpg', resolution=1))
    rows, cols = np.nonzero(warped[..., 2] > 128)
    assert (cols.min(), rows.min(), cols.max(), rows.max()) == (16, 8, 63, 31)


ZONE_60 = dict(crs='EPSG:32660', transform=Affine(100, 0, 660_000, 0, -100, 6_670_000))
PAST_180 = dict(crs='EPSG:4326', transform=Affine(0.002, 0, 179.8, 0, -0.001, 60.1))
WORLD = dict(crs='EPSG:4326', transform=Affine(1.8, 0, -180, 0, -0.9, 90))


@pytest.mark.parametrize(
    ('place', 'crs'), [(ZONE_60, 3857), (ZONE_60, 4326), (PAST_180, 3857), (WORLD, 3857)]
)
def test_warp_that_would_leave_a_sliver_is_refused(tmp_path, place, crs):
    write_scene(tmp_path / 'a.tif', 200, 200, **place)
    with pytest.raises(ValueError, match=r'a\.tif cannot be warped .*antimeridian or near a pole'):
        tiles(tmp_path, crs=crs)


@pytest.mark.parametrize(
    ('place', 'crs'), [(ZONE_60, 3832), (PAST_180, None), (PAST_180, 32660), (PAST_180, 32601)]
)
def test_both_sides_of_the_antimeridian_keep_their_pixels_and_labels(tmp_path, place, crs):
    pixels = np.ones((200, 200, 1), np.uint8)
    pixels[98:103, 8:13] = pixels[98:103, 188:193] = 200
    write_scene(tmp_path / 'a.tif', pixels=pixels, **place)
    x, y = place['transform'] * np.array([[10.5, 190.5], [100.5, 100.5]])
    lon, lat = transform(place['crs'], 'EPSG:4326', x, y)
    points = [Point((east + 180) % 360 - 180, north) for east, north in zip(lon, lat, strict=True)]
    assert points[0].x > 179 and points[1].x < -179
    write_labels(tmp_path / 'l.json', points, transform=Affine.identity(), crs=None)
    dataset = tiles(tmp_path, ann_file='l.json', point_size=2, crs=crs, tile_size=500)
    loaded = mosaic(dataset)
    corners = scene_boxes(dataset).astype(int)
    assert [loaded[top + 1, left + 1, 0] for left, top, *_ in corners] == [200, 200]
    assert (loaded > 0).mean() > 0.8


@pytest.mark.parametrize(('crs', 'least'), [('EPSG:6933', 0.97), ('ESRI:54009', 0.75)])
def test_the_world_warps_to_a_crs_that_holds_it(tmp_path, crs, least):
    write_scene(tmp_path / 'a.tif', 200, 200, **WORLD)
    assert (mosaic(tiles(tmp_path, crs=crs)) > 0).mean() > least


def test_warp_that_would_flatten_a_pole_needs_a_resolution(tmp_path):
    pole = dict(crs='EPSG:3031', transform=Affine(1000, 0, -1e5, 0, -1000, 1e5))
    write_scene(tmp_path / 'a.tif', 200, 200, count=1, **pole)
    with pytest.raises(ValueError, match=r'leaves 283 x 1 of its 200 x 200 pixels'):
        tiles(tmp_path, crs=4326)
    assert tiles(tmp_path, crs=4326, resolution=0.05).readers[0].scene.grid.height > 20


LOCAL = 'LOCAL_CS["site grid",UNIT["metre",1]]'


def test_local_crs(tmp_path):
    write_scene(tmp_path / 'a.tif', 100, 100, crs=LOCAL)
    write_labels(tmp_path / 'l.json', [box(1, 1, 9, 9)])
    with pytest.raises(
        ValueError, match=r'l\.json cannot be placed on .*a\.tif.*LOCAL_CS.*label_crs'
    ):
        tiles(tmp_path, ann_file='l.json')
    with pytest.raises(ValueError, match=r'a\.tif cannot be warped.*LOCAL_CS'):
        tiles(tmp_path, crs=4326)
    own = tiles(tmp_path).readers[0].scene.grid.crs
    assert scene_boxes(tiles(tmp_path, ann_file='l.json', label_crs=own)).tolist() == [[1, 1, 9, 9]]


def test_transform_without_size(tmp_path):
    write_scene(tmp_path / 'a.tif', transform=Affine(1, 1, 5, 1, 1, 5))
    write_labels(tmp_path / 'l.json', [box(1, 1, 9, 9)])
    with pytest.raises(ValueError, match=r'a\.tif has the transform .* have no size'):
        tiles(tmp_path, ann_file='l.json')


def test_coco_file_without_labels(tmp_path):
    write_scene(tmp_path / 'a.tif')
    (tmp_path / 'l.json').write_text(json.dumps(dict(images=[], categories=[])))
    with pytest.raises(ValueError, match=r"l\.json .* lacks the key or id 'annotations'"):
        tiles(tmp_path, ann_file='l.json')
