"""What labelling tools and GIS export: their formats, their turned boxes, and their gaps."""

import base64
import json

import cv2
import numpy as np
import pyarrow.parquet
import pyogrio
import pytest
import shapely
from matplotlib.colors import to_rgb
from pyproj import CRS as ProjCRS
from shapely import Point, box

from mmext.adapter import pictures
from mmext.det.visualization.samples import draw_samples
from mmext.geo.io.geometry import reproject
from mmext.geo.labels import matching
from tests.support.families import family_job
from tests.support.runs import On, build
from tests.support.scenes import (
    CRS,
    PIPELINE,
    on_map,
    scene_boxes,
    tiles,
    write_coco,
    write_labels,
    write_scene,
)
from tests.support.tile_runs import tile_config

from . import test_label_formats

KINDS, read = test_label_formats.KINDS, test_label_formats.read
OAK, PINE, UPRIGHT = [10, 20, 40, 60], [100, 120, 130, 150], [95, 50, 105, 150]
BOTH = [(OAK, 0), (PINE, 1)]
PLAIN = dict(driver='PNG', crs=None, transform=None)


def in_degrees(shape):
    return reproject(np.array([on_map(shape)]), CRS, 'EPSG:4326')[0]


def labelme(*shapes, **more):
    content = dict(shapes=shapes, imagePath='..\\a.tif', imageWidth=400, imageHeight=200)
    return json.dumps(content | more)


def test_labelme(read):
    mask = base64.b64encode(cv2.imencode('.png', np.full((5, 8), 255, np.uint8))[1]).decode()
    content = labelme(
        dict(label='Oak', shape_type='rectangle', points=[[40, 20], [10, 60]]),
        dict(label='pine', points=[[100, 120], [110, 120], [100, 130]], group_id=1),
        dict(label='pine', points=[[130, 150], [120, 150], [130, 140]], group_id=1),
        dict(label='oak', shape_type='circle', points=[[200, 50], [203, 54]]),
        dict(label='oak', shape_type='point', points=[[300, 50]]),
        dict(label='oak', shape_type='mask', points=[[7, 9], [14, 13]], mask=mask),
        dict(label='oak', shape_type='linestrip', points=[[0, 0], [9, 9], [0, 9]]),
    )
    others = [([195, 45, 205, 55], 0), ([298, 48, 302, 52], 0), ([7, 9, 15, 14], 0)]
    assert read('l.json', '\ufeff' + content, point_size=4) == BOTH + others
    with pytest.raises(ValueError, match=r'labels a\.tif at \(800, 200\) pixels'):
        read('l.json', labelme(dict(label='oak', points=[[0, 0], [9, 9], [0, 9]]), imageWidth=800))


CVAT = """<annotations><version>1.1</version><meta/>
<image id="0" name="in/b.jpg" width="9" height="9">
<box label="oak" xtl="1" ytl="1" xbr="5" ybr="5"/></image>
<image id="1" name="in/a.tif" width="400" height="200">
<box label="oak" xtl="10" ytl="20" xbr="40.00" ybr="60"/><tag label="summer"/>
<polygon label="pine" points="100,120;130,120;115,150"/>
<box label="oak" xtl="50" ytl="95" xbr="150" ybr="105" rotation="90.00"/>
<ellipse label="oak" cx="200" cy="50" rx="10" ry="5" rotation="90"/>
<mask label="oak" rle="1, 2, 2, 1, 2" left="7" top="9" width="4" height="2"/>
<points label="pine" points="300,50;320,50"/><polyline label="oak" points="0,0;9,9;0,9"/>
</image></annotations>"""


def test_cvat(read):
    others = [(UPRIGHT, 0), ([195, 40, 205, 60], 0), ([8, 9, 10, 11], 0)]
    points = [([298, 48, 302, 52], 1), ([318, 48, 322, 52], 1)]
    assert read('l.xml', CVAT, point_size=4) == BOTH + others + points
    with pytest.raises(ValueError, match="export it as 'CVAT for images'"):
        read('l.xml', '<annotations><track id="0" label="oak"/></annotations>')


def test_turned_box_in_cvats_coco(tmp_path):
    write_scene(tmp_path / 'a.tif')
    turned = dict(bbox=[50, 95, 100, 10], attributes=dict(rotation=90.0), segmentation=[])
    write_coco(
        tmp_path / 'l.json', ['a.tif'], [turned, turned | dict(attributes=dict(rotation=30))]
    )
    first, second = tiles(tmp_path, ann_file='l.json', tile_size=300)[0]['instances']
    assert first['bbox'] == UPRIGHT
    # Clockwise on the screen, so its right end goes down.
    assert shapely.Polygon(np.reshape(second['mask'], (-1, 2))).contains(Point(135, 120))


def test_label_studio(read):
    size = dict(original_width=400, original_height=200)
    values = [
        dict(x=2.5, y=10, width=7.5, height=20, rotation=0, rectanglelabels=['oak']),
        dict(points=[[25, 60], [32.5, 60], [30, 75]], polygonlabels=['pine']),
        dict(x=26.25, y=25, width=25, height=5, rotation=90, rectanglelabels=['oak']),
    ]
    results = [dict(size, id=n, value=value) for n, value in enumerate(values)]
    results.append(dict(id=9, type='choices', value=dict(choices=['summer'])))
    image, expected = '/data/upload/3/0a1b2c3d-a.tif', [*BOTH, (UPRIGHT, 0)]
    done = [dict(result=results[:1], updated_at='2025'), dict(result=results, updated_at='2026')]
    done.append(dict(result=[], was_cancelled=True, updated_at='2027'))
    task = dict(data=dict(image=image), annotations=done)
    assert read('l.json', json.dumps([task])) == read('l.json', json.dumps(task)) == expected
    least = dict(image=image, annotation_id=1, label=[size | value for value in values])
    assert read('l.json', json.dumps([least])) == expected
    results[0]['value'] = dict(format='rle', rle=[0], brushlabels=['oak'])
    with pytest.raises(ValueError, match='Brush labels to COCO'):
        read('l.json', json.dumps([task]))


@pytest.mark.parametrize('header', ['', '\ufeffimagesource:GoogleEarth\r\ngsd:null\r\n'])
def test_dota(read, tmp_path, header):
    text = header + '25 20 40 40 25 60 10 40 oak 0\n\n100.0 120 130 120 130 150 100 150\tpine 1\n'
    assert read('l.txt', text) == BOTH
    assert tiles(tmp_path, classes=KINDS, ann_file='l.txt', tile_size=400).get_cat_ids(0) == [0]
    with pytest.raises(ValueError, match=r'line \d has 3 values'):
        read('l.txt', text + '1 2 3')


@pytest.mark.parametrize('crs', [None, CRS])
def test_geoparquet(read, tmp_path, crs):
    shapes = [(on_map if crs else in_degrees)(box(*own)) for own in (OAK, PINE)]
    column = dict(encoding='WKB', **dict(crs=ProjCRS(crs).to_json_dict()) if crs else {})
    geo = json.dumps(dict(primary_column='shape', columns=dict(shape=column)))
    table = pyarrow.table(dict(kind=KINDS, shape=shapely.to_wkb(shapes)), metadata=dict(geo=geo))
    pyarrow.parquet.write_table(table, tmp_path / 'x')
    content = (tmp_path / 'x').read_bytes()
    assert read('l.parquet', content, label_field='kind') == BOTH
    with pytest.raises(ValueError, match=r"no field 'k'.*\['kind'\]"):
        read('l.parquet', content, label_field='k')
    with pytest.raises(OSError, match=r'l\.parquet is cut short'):
        read('l.parquet', content[:-99], label_field='kind')


@pytest.mark.parametrize('write', [shapely.to_wkt, shapely.to_geojson, lambda s: s.wkb_hex])
def test_footprint_in_a_csv_prevails_over_the_point_beside_it(read, write):
    shape, (point, lone) = in_degrees(box(*OAK)), map(in_degrees, (Point(25, 40), Point(115, 135)))
    cell = (shape.wkt if write is shapely.to_wkt else write(shape)).replace('"', '""')
    rows = f'{point.y},{point.x},oak,"{cell}"\n{lone.y},{lone.x},pine,\n'
    assert read('l.csv', 'latitude,longitude,label,geometry\n' + rows, point_size=30) == BOTH


def test_outlines_in_a_csv_of_pixels(read):
    rows = f'a.tif;oak;{box(*OAK)};round\na.tif;pine;{box(*PINE).segmentize(0.005)};\n'
    assert read('l.csv', 'image_path;label;geometry;shape\n' + rows) == BOTH
    with pytest.raises(ValueError, match=r"line 3, WKT: 'POLYGON \(\(1' is not a whole shape"):
        read('l.csv', f'WKT,label\n"{box(*OAK)}",oak\nPOLYGON ((1,pine\n')


def test_geojson_entries_of_another_type(read):
    shapes = [shapely.geometry.mapping(in_degrees(box(*own))) for own in (OAK, PINE, UPRIGHT)]
    first, second = (dict(geometry=shape, properties={}) for shape in shapes[:2])
    inner = dict(type='FeatureCollection', features=[second | dict(type='feature')])
    entries = [first | dict(type='Feature'), inner, shapes[2]]
    content = json.dumps(dict(type='FeatureCollection', features=entries))
    assert read('l.geojson', content, classes=['tree']) == [(OAK, 0), (PINE, 0), (UPRIGHT, 0)]


def test_labels_on_a_plain_photo(tmp_path):
    write_scene(tmp_path / 'a.png', **PLAIN)

    def boxes(shape, crs, **options):
        wkb, kind = shapely.to_wkb([shape]), shape.geom_type
        pyogrio.raw.write(str(tmp_path / 'l.gpkg'), wkb, [], [], crs=crs, geometry_type=kind)
        return scene_boxes(tiles(tmp_path, 'a.png', ann_file='l.gpkg', **options)).tolist()

    # QGIS shows it below y = 0, and gives a new layer the project's CRS.
    assert boxes(box(10, -60, 40, -20), 'EPSG:4326') == boxes(box(*OAK), 'EPSG:4326') == [OAK]
    for shape in (box(11.5, 48.1, 11.5001, 48.1001), Point(11.51, 48.12)):
        with pytest.raises(ValueError, match=r'longitudes and latitudes, but .*a\.png has no CRS'):
            boxes(shape, 'EPSG:4326', point_size=2)
    assert boxes(shape, 'EPSG:4326', point_size=2, label_crs='pixels') == [
        [10.51, 47.12, 12.51, 49.12]
    ]


def test_several_files_and_globs(tmp_path, log):
    for name in 'ab':
        write_scene(tmp_path / f'{name}.tif', 128, 128)
    (tmp_path / 'in [1]').mkdir()
    write_labels(tmp_path / 'in [1]/north.geojson', [box(1, 1, 9, 9)])
    write_labels(tmp_path / 'in [1]/south.geojson', [box(1, 91, 9, 99)])
    for name, image, x in (('a', '', 20), ('renamed', 'b.png', 40), ('other', 'c.png', 60)):
        shape = dict(label='tree', shape_type='rectangle', points=[[x, 0], [x + 9, 9]])
        (tmp_path / f'in [1]/{name}.json').write_text(
            json.dumps(dict(shapes=[shape], imagePath=image))
        )

    def lefts(ann_file):
        dataset = tiles(tmp_path, ann_file=ann_file)
        return [sorted(one['bbox'][0] for one in dataset[i]['instances']) for i in (0, 1)]

    assert lefts('in [1]/*.geojson') == [[1, 1], [1, 1]] and lefts('in [1]/*.json') == [[20], [40]]
    assert lefts(['in [1]/north.geojson', 'in [1]/{stem}.json']) == [[1, 20], [1]]
    assert '1 label files are for no scene, such as' in log()
    for typo in ('west.geojson', 'west/{stem}.json', 'west/*.json'):
        with pytest.raises(FileNotFoundError, match=r'no label file matches .*west'):
            lefts(['in [1]/north.geojson', typo])


@pytest.mark.parametrize(
    ('name', 'content', 'words'),
    [
        ('l.json', '{"a.jpg1": {"regions": [{"shape_attributes": {}}]}}', 'VGG Image Annotator'),
        ('l.json', '[{"image_id": 1, "bbox": [1, 1, 5, 5], "score": 1}]', "COCO's results"),
        (
            'l.json',
            '{"shapes": [{"label": "oak"}], "imagePath": ""}',
            "LabelMe JSON, it lacks .*'points'",
        ),
        ('l.json', '{"images": [], "annotations": [', 'looks like COCO JSON'),
        ('l.txt', 'Car 0 0 0 1 2 3 4 0 0 0 0 0 0 0\n', 'KITTI'),
        ('l.xml', '<HRSC_Image/>', 'convert it to DOTA'),
        ('l.dat', 'xmin,ymin,xmax,ymax\n', 'the ending .csv'),
        ('l.json', '{"colour": 1}', 'convert it to one of the formats'),
    ],
)
def test_a_file_in_no_format_is_told_what_it_resembles(read, name, content, words):
    with pytest.raises(ValueError, match=words) as caught:
        read(name, content)
    assert 'UTF-8' not in str(caught.value)


def test_namesakes_are_not_compared_each_with_each(monkeypatch):
    likeness, calls = matching._similarity, []
    monkeypatch.setattr(matching, '_similarity', lambda *given: calls.append(1) or likeness(*given))
    names = [f'plot{n}/ortho.tif' for n in range(400)]
    scenes = [f'/data/{name}' for name in names]
    assert matching.match_images('/data/l.json', names, scenes) == dict(
        zip(scenes, range(400), strict=True)
    )
    assert len(calls) == 400


@pytest.mark.parametrize(
    ('family', 'erased'), [('rtmdet', True), ('faster_rcnn', True), (None, False)]
)
def test_an_ignored_object_is_not_learned_as_background(tmp_path, family, erased):
    write_scene(tmp_path / 'a.tif', 64, 64)
    labels = [dict(bbox=[4, 4, 20, 20], iscrowd=1), dict(bbox=[20, 20, 20, 20])]
    write_coco(tmp_path / 'l.json', ['a.tif'], labels)
    config = tile_config(
        tmp_path, dict(ann_file='l.json', metainfo=dict(classes=('tree', 'x'))), None
    )
    config['model']['bbox_head']['num_classes'] = 2
    config['model'] = family_job(family, 1)['model'] if family else config['model']
    config['train_dataloader']['dataset']['scenes'] = 'a.tif'
    seen = []
    look = On(before_train_iter=lambda _, data_batch, **__: seen.append(data_batch['inputs'][0]))
    build(tmp_path, dict(config, runner_type='ResilientRunner'), [look]).train()
    assert seen[0][:, 5:19, 5:19].any() != erased and seen[0][:, 20:, 20:].all()


def test_each_branch_of_a_tile_is_a_sample_and_can_be_browsed(tmp_path):
    write_scene(tmp_path / 'a.tif')
    write_labels(tmp_path / 'a.json', [box(*OAK)])
    views = dict(
        branch_field=['labelled', 'weak', 'strong'], weak=PIPELINE[2:], strong=PIPELINE[2:]
    )
    pipeline = [*PIPELINE[:2], dict(type='mmdet.MultiBranch', **views)]
    dataset = tiles(tmp_path, ann_file='a.json', pipeline=pipeline)
    samples = dataset[0]['data_samples']
    assert samples['labelled'] is None and samples['weak'].window == samples['strong'].window
    assert draw_samples(dataset, tmp_path / 'out.png', 2) == 2


def test_every_class_has_its_own_colour_and_its_place_in_the_key():
    colours = np.array([to_rgb(pictures.colour(label)) for label in range(200)])
    assert len(np.unique(colours, axis=0)) == 200
    assert np.linalg.norm(np.diff(colours, axis=0), axis=1).min() > 0.25
    assert list(pictures.class_key([f'c{n}' for n in range(30)], [29, 3, 29])) == ['c3', 'c29']


def test_a_glob_gives_no_scene_the_labels_of_another_image(tmp_path):
    for year, x in ((2019, 20), (2023, 40)):
        write_scene(tmp_path / f'{year}/a.tif', 128, 128, seed=year)
        (tmp_path / f'{year}/a.csv').write_text(f'xmin,ymin,xmax,ymax\n{x},0,50,9\n')
    (tmp_path / '2023/b.csv').write_text('xmin,ymin,xmax,ymax\n1,0,50,9\n')
    for labels in ('*/*.csv', ['2023/*.csv', './2023/a.csv']):
        assert scene_boxes(tiles(tmp_path, '2023/a.tif', ann_file=labels)).tolist() == [
            [40, 0, 50, 9]
        ]


@pytest.mark.parametrize('shape', ['POINT (25 40)', 'POLYGON EMPTY', on_map(box(*OAK))])
def test_a_geometry_that_is_no_outline_of_its_box_leaves_the_box(read, shape):
    assert (
        read('l.csv', f'xmin,ymin,xmax,ymax,label,geometry\n10,20,40,60,oak,"{shape}"') == BOTH[:1]
    )


def test_names_of_label_studios_uploads(tmp_path):
    write_scene(tmp_path / 'plot (1).tif', 100, 100)
    shape = dict(x=10, y=20, width=30, height=40, original_width=100, original_height=100)
    task = dict(image='/data/upload/3/0a1b2c3d-plot_1.tif', annotation_id=1, box=[shape])
    task['label'] = [dict(shape, labels=['tree'])]
    (tmp_path / 'l.json').write_text(json.dumps([task]))
    assert scene_boxes(tiles(tmp_path, ann_file='l.json')).tolist() == [OAK]
    twin = dict(task, image='/data/upload/3/ffffffff-plot_1.tif')
    (tmp_path / 'l.json').write_text(json.dumps([task, twin]))
    with pytest.raises(ValueError, match='several images named'):
        tiles(tmp_path, ann_file='l.json')


def test_dota_whose_classes_are_numbers(read):
    assert read('l.txt', '25 20 40 40 25 60 10 40 737 0\n', classes=['737']) == BOTH[:1]
