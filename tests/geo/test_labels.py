import json

import numpy as np
import pyogrio
import pytest
import shapely
from mmdet.datasets.transforms import LoadAnnotations
from pycocotools import mask as coco_mask
from shapely import LineString, MultiPoint, MultiPolygon, Point, Polygon, box

import mmext
from mmext.geo.io.geometry import reproject
from tests.support.scenes import CRS, on_map, scene_boxes, tiles, write_labels, write_scene

WITH_MASKS = [mmext.LoadRasterTile(), LoadAnnotations(with_mask=True)]


@pytest.fixture(autouse=True)
def _scene(tmp_path):
    write_scene(tmp_path / 'a.tif', 256, 128)


def convert(path, geometries, source, target, **options):
    wkb = shapely.to_wkb(reproject(np.array(geometries), source, target))
    names = np.array(['tree'] * len(wkb), object)
    kind = geometries[0].geom_type
    pyogrio.raw.write(str(path), wkb, [names], ['kind'], geometry_type=kind, crs=target, **options)


@pytest.mark.parametrize(
    ('name', 'crs', 'options'),
    [
        ('l.gpkg', 'EPSG:4326', {}),
        ('l.shp', 'EPSG:3857', {}),
        ('l.json', 'EPSG:4326', dict(driver='GeoJSON', RFC7946='YES', COORDINATE_PRECISION=9)),
    ],
)
def test_formats_and_crss(tmp_path, name, crs, options):
    convert(tmp_path / name, [on_map(box(10, 20, 50, 60))], CRS, crs, **options)
    boxes = scene_boxes(tiles(tmp_path, ann_file=name, label_field='kind'))
    np.testing.assert_allclose(boxes, [(10, 20, 50, 60)], atol=0.01)


@pytest.mark.parametrize('form', ['{stem}.json', 'all.gpkg', '{stem}.shp'])
def test_real_trees_land_on_their_csvs(real_data, tmp_path, form):
    paths, everything = sorted(real_data.glob('urban-trees/*/*.tif')), []
    for path in paths:
        meta, _, wkb, _ = pyogrio.raw.read(path.with_suffix('.json'))
        points = shapely.from_wkb(wkb)
        everything += list(reproject(points, meta['crs'], 'EPSG:4326'))
        if form.endswith('shp'):
            convert(tmp_path / f'{path.stem}.shp', points, meta['crs'], 'EPSG:4326')
        (tmp_path / f'{path.stem}.json').symlink_to(path.with_suffix('.json'))
    convert(tmp_path / 'all.gpkg', everything, 'EPSG:4326', 'EPSG:4326')
    dataset = tiles(tmp_path, paths, ann_file=form, point_size=0.01, tile_size=256)
    assert len(dataset) == 88
    for index, path in enumerate(paths):
        ours = np.array([i['bbox'][:2] for i in dataset.get_data_info(index)['instances']])
        # The CSV names a pixel, whose centre is half a pixel on.
        theirs = np.loadtxt(path.with_suffix('.csv'), delimiter=',', skiprows=1, ndmin=2) + 0.5
        assert np.abs(theirs[:, None] - ours).max(axis=2).min(axis=1).max() <= 1, path.name


def test_cut_objects_are_clipped_and_slivers_ignored(tmp_path):
    # The triangle has a quarter of its area, but half of its box, in the second tile.
    triangle = Polygon([(108, 60), (148, 80), (108, 100)])
    write_labels(tmp_path / 'a.json', [box(120, 10, 160, 30), triangle, box(100, 110, 128, 120)])
    dataset = tiles(tmp_path, ann_file='a.json')
    left, right = (
        [(i['bbox'], i['ignore_flag']) for i in dataset.get_data_info(n)['instances']]
        for n in (0, 1)
    )
    assert left == [([120, 10, 128, 30], 1), ([108, 60, 128, 100], 0), ([100, 110, 128, 120], 0)]
    assert right == [([0, 10, 32, 30], 0), ([0, 70, 20, 90], 1)]
    lenient = tiles(tmp_path, ann_file='a.json', min_visible=0.1)
    assert not any(i['ignore_flag'] for i in lenient.get_data_info(0)['instances'])


def test_masks_keep_holes_and_parts(tmp_path):
    courtyards = box(10, 10, 90, 60) - box(20, 20, 30, 50) - box(60, 30, 80, 40)
    parts = MultiPolygon([box(100, 70, 110, 80), box(120, 90, 140, 100)])
    write_labels(tmp_path / 'a.json', [courtyards, parts, Point(50, 100)])
    sample = tiles(tmp_path, ann_file='a.json', point_size=8, pipeline=WITH_MASKS)[0]
    rows, cols = np.mgrid[:128, :128] + 0.5
    for mask, shape in zip(
        sample['gt_masks'].masks, (courtyards, parts, box(46, 96, 54, 104)), strict=True
    ):
        np.testing.assert_array_equal(mask, shapely.contains_xy(shape, cols, rows))


def coco(**changes):
    bitmap = np.zeros((128, 256), np.uint8, order='F')
    bitmap[50:60, 40:70] = 1
    rle = coco_mask.encode(bitmap)
    annotations = [
        dict(bbox=[130, 10, 20, 20], segmentation=[[130, 10, 150, 10, 130, 30]], category_id=7),
        dict(
            bbox=[40, 50, 30, 10],
            segmentation=dict(rle, counts=rle['counts'].decode()),
            category_id=7,
            iscrowd=1,
        ),
        dict(bbox=[5, 5, 10, 10], category_id=3),
    ]
    return dict(
        images=[dict(id=4, file_name='images\\a.tif', width=256, height=128) | changes],
        categories=[dict(id=3, name='car'), dict(id=7, name='tree')],
        annotations=[dict(a, id=n, image_id=4) for n, a in enumerate(annotations)],
    )


def test_coco_json(tmp_path):
    (tmp_path / 'coco.json').write_text(json.dumps(coco()), encoding='utf-8-sig')
    dataset = tiles(tmp_path, ann_file='coco.json', pipeline=WITH_MASKS)
    assert scene_boxes(dataset).tolist() == [[40, 50, 70, 60], [130, 10, 150, 30]]
    assert [dataset[i]['gt_ignore_flags'].tolist() for i in (0, 1)] == [[True], [False]]
    assert [dataset[i]['gt_masks'].areas[0] for i in (0, 1)] == pytest.approx([300, 200], abs=10)
    halved = tiles(tmp_path, ann_file='coco.json', resolution=1)
    assert scene_boxes(halved).tolist() == [[65, 5, 75, 15], [20, 25, 35, 30]]


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        (dict(width=512), "must be in the scene's own pixels"),
        (dict(file_name='z.tif'), "named like \\['z'\\]"),
    ],
)
def test_coco_json_for_other_images(tmp_path, changes, message):
    (tmp_path / 'coco.json').write_text(json.dumps(coco(**changes)))
    with pytest.raises(ValueError, match=message):
        tiles(tmp_path, ann_file='coco.json')


def test_what_is_left_out_is_counted_in_one_line(tmp_path, log):
    write_scene(tmp_path / 'b.tif', 64, 64)
    bow_tie = Polygon([(0, 0), (20, 20), (20, 0), (0, 20)])
    geometries = [
        MultiPoint([(30, 30), (40, 40)]),
        bow_tie,
        Point(5, 5),
        None,
        LineString([(0, 0), (5, 5)]),
    ]
    write_labels(tmp_path / 'a.json', geometries, ['tree', ' tree', 'car', 'tree', 'tree'])
    dataset = tiles(tmp_path, ann_file='{stem}.json', label_field='kind', point_size=2)
    assert scene_boxes(dataset).tolist() == [[29, 29, 31, 31], [39, 39, 41, 41], [0, 0, 20, 20]]
    assert (
        "3 objects; 1 scenes without a label file; left out 1 labels of other classes ['car'] and "
        '2 empty or unusable geometries; repaired 1 invalid ones'
    ) in log()


def test_class_names_as_people_type_them(tmp_path):
    write_labels(
        tmp_path / 'a.json', [box(1, 1, 9, 9)] * 4, ['CHÊNE  vert', 'che\u0302ne vert', 'A', 'a']
    )
    dataset = tiles(
        tmp_path, classes=('chêne vert', 'a', 'A'), ann_file='a.json', label_field='kind'
    )
    assert dataset.get_cat_ids(0) == [0, 0, 2, 1]


def test_numbers_as_classes(tmp_path):
    write_labels(tmp_path / 'a.json', [box(1, 1, 9, 9)] * 3, [2, None, 1])
    options = dict(classes=('1', '2'), ann_file='a.json', label_field='kind')
    with pytest.raises(
        ValueError, match=r"1 labels without a class in 'kind'.*class_map=\{'': '1'\}"
    ):
        tiles(tmp_path, **options)
    assert tiles(tmp_path, class_map={'': '1'}, **options).get_cat_ids(0) == [1, 0, 0]


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(ann_file='{stem}.geojson'), r'no label file matches .*looked for .*a\.geojson'),
        (dict(label_field='class'), r"a\.json has no field 'class'.*\['kind', 'note'\]"),
        (dict(classes=('a', 'b')), r"must tell classes apart.*\['kind', 'note'\]"),
        (
            dict(label_field='kind', classes=('palm',)),
            r"\['tree'\], match none of classes=\['palm'\]",
        ),
        (dict(point_size=None), r'a\.json has point labels: set point_size'),
        (dict(classes=()), 'needs a tuple of class names'),
        (dict(ann_file='a.tif'), r'a\.tif cannot be read as labels'),
        (
            dict(label_crs='EPSG:32610'),
            r'none of its 1 labels falls in any scene \(labels are in EPSG:32610 near 33\.\d+N '
            r'124\.\d+W; a\.tif is in EPSG:32611 near 33\.\d+N 118\.\d+W\)',
        ),
    ],
)
def test_mistakes_name_the_file_and_the_cause(tmp_path, options, message):
    write_labels(tmp_path / 'a.json', [Point(9, 9)])
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        tiles(tmp_path, **dict(ann_file='a.json', point_size=4) | options)


def test_labels_that_lost_their_crs(tmp_path):
    write_labels(tmp_path / 'a.json', [box(1, 1, 9, 9)], crs=None)
    convert(tmp_path / 'a.shp', [on_map(box(1, 1, 9, 9))], CRS, CRS)
    (tmp_path / 'a.prj').unlink()
    for name, message in (
        ('a.json', 'nowhere on Earth.*label_crs'),
        ('a.shp', r'restore the \.prj'),
    ):
        with pytest.raises(ValueError, match=message):
            tiles(tmp_path, ann_file=name)
        assert scene_boxes(tiles(tmp_path, ann_file=name, label_crs=CRS)).tolist() == [[1, 1, 9, 9]]


def test_geopackage_with_two_layers(tmp_path):
    for layer, side in (('old', 5), ('new', 9)):
        convert(tmp_path / 'a.gpkg', [on_map(box(1, 1, side, side))], CRS, CRS, layer=layer)
    with pytest.raises(ValueError, match=r"layers \['old', 'new'\]: choose one with label_layer"):
        tiles(tmp_path, ann_file='a.gpkg')
    assert scene_boxes(tiles(tmp_path, ann_file='a.gpkg', label_layer='new'))[0, 2] == 9


def test_empty_files(tmp_path):
    write_labels(tmp_path / 'a.json', [])
    with pytest.raises(ValueError, match='holds no point or polygon'):
        tiles(tmp_path, ann_file='{stem}.json', label_field='kind')
    write_scene(tmp_path / 'b.tif', 64, 64)
    write_labels(tmp_path / 'b.json', [box(1, 1, 9, 9)])
    assert len(scene_boxes(tiles(tmp_path, ann_file='{stem}.json', label_field='kind'))) == 1
