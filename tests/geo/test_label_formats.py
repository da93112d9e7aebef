"""CSV, Pascal VOC and YOLO, as people and their programs save them."""

import numpy as np
import pytest
from rasterio.warp import transform
from shapely import box

from tests.support.scenes import CRS, TRANSFORM, scene_boxes, tiles, write_labels, write_scene

BOXES = [[10, 20, 40.5, 60], [100, 120, 130, 150]]
CSV = 'image_path,xmin,ymin,xmax,ymax,label\na.tif,10,20,40.5,60,Oak\na.tif,100,120,130,150,Pine\n'
KINDS = ('oak', 'pine')


@pytest.fixture
def read(tmp_path):
    write_scene(tmp_path / 'a.tif', 400, 200)

    def boxes_and_classes(name, content, classes=KINDS, **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        dataset = tiles(tmp_path, classes=classes, ann_file=name, tile_size=400, **options)
        found = dataset.get_data_info(0)['instances']
        return [(np.round(one['bbox'], 1).tolist(), one['bbox_label']) for one in found]

    return boxes_and_classes


BOTH = [(BOXES[0], 0), (BOXES[1], 1)]


@pytest.mark.parametrize(
    'content',
    [
        CSV,
        '\ufeff' + CSV.replace('\n', '\r\n'),
        CSV.replace('\n', '\r'),
        CSV.replace(',', '\t'),
        CSV.replace('Oak', 'OAK.'),
        CSV.replace(',', ', '),
        'sep=;\n' + CSV.replace(',', ';').replace('40.5', '40,5'),
        'Trees of plot 7,,\n\n' + CSV.replace('\n', ',,\n') + ',,,,,\n',
        CSV.replace('xmin,ymin', 'X Min (px),Y_MIN').replace('40.5', '4.05E+01'),
        CSV.replace('a.tif', '"C:\\Users\\x\\a.TIF"'),
        CSV.replace('Oak\n', 'Oak\n' + CSV.splitlines()[0] + '\n'),
        CSV + 'a.tif,0,0,0,0,Oak\nb.tif,,,,,\n',
    ],
)
def test_csv_of_boxes(read, content):
    assert read('l.csv', content) == BOTH


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        (CSV.encode('utf-16'), 'not UTF-8'),
        (CSV.replace('Oak', 'Chêne').encode('cp1252'), 'not UTF-8'),
        (CSV.partition('\n')[2], 'no header that names its coordinates'),
        (CSV.replace('40.5', 'n/a'), "line 2, xmax: 'n/a' is not a plain number"),
        (CSV.replace('40.5', ''), "line 2, xmax: '' is not"),
        (CSV.replace('40.5', '"1,040"'), "line 2: '1,040' may have decimals or thousands"),
        (CSV.replace(',', ';').replace('40.5', '1.040'), 'may have decimals or thousands'),
        (CSV.replace('40.5', '40,5'), 'line 2 has 7 cells'),
        (CSV[:-12], 'line 3 has 4 cells'),
        (CSV + 'Total: 2 trees\n', 'line 4 has 1 cells'),
        (CSV + ',110,140,170,210,\n', 'line 4 has no image_path'),
        (CSV.replace('label', 'xmin'), "two columns named 'xmin'"),
        (CSV.replace('label', 'kind'), r"set label_field to one of \['image_path'"),
        ('xmin,ymin,xmax,ymax,label\n0.1,0.1,0.2,0.3,Oak\n', 'no coordinate above 1'),
        ('easting,northing,label\n400010,3749990,Oak\n', 'state their CRS'),
        ('lat,lon,label\n-118.1,33.9,Oak\n', 'line 2: longitude 33.9, latitude -118.1 is nowhere'),
        (CSV.replace('a.tif', 'other.tif'), r"named like \['other.tif'\]"),
    ],
)
def test_doubtful_csv_is_refused(read, content, message):
    with pytest.raises(ValueError, match=rf'l\.csv.*{message}'):
        read('l.csv', content, point_size=4)


def test_csv_of_points(read):
    x, y = TRANSFORM * (50, 70)
    (lon,), (lat,) = transform(CRS, 'EPSG:4326', [x], [y])
    options, expected = dict(classes=('tree',), point_size=16), [([42, 62, 58, 78], 0)]
    assert read('l.csv', 'x,y\n50,70\n', **options) == expected
    assert read('l.csv', f'id,Latitude,Longitude\n1,{lat:.9f},{lon:.9f}\n', **options) == expected
    assert read('l.csv', f'x,y\n{x},{y}\n', label_crs=CRS, **options) == expected
    assert read('l.csv', f'WKT,id\nPOINT ({x} {y}),1\n', label_crs=CRS, **options) == expected


def test_degrees_under_x_and_y_are_not_taken_for_pixels(tmp_path):
    write_scene(tmp_path / 'a.tif', crs='EPSG:32633')
    (lon,), (lat,) = transform('EPSG:32633', 'EPSG:4326', *zip(TRANSFORM * (50, 70)))
    (tmp_path / 'l.csv').write_text(f'x,y\n{lon},{lat}\n')
    with pytest.raises(ValueError, match=r"longitudes and latitudes .* label_crs='EPSG:4326'"):
        tiles(tmp_path, ann_file='l.csv', point_size=8)


def test_csv_gives_each_scene_its_rows_and_one_without_names_is_refused(tmp_path):
    for name in ('north/a', 'south/a', 'south/b'):
        write_scene(tmp_path / f'{name}.tif', 100, 100)
    (tmp_path / 'l.csv').write_text('image,x,y\nsouth/a.tif,10,10\nnorth/a.tif,20,20\n')
    dataset = tiles(tmp_path, '*/*.tif', ann_file='l.csv', point_size=2)
    assert scene_boxes(dataset)[:, 0].tolist() == [19, 9] and not dataset.get_cat_ids(2)
    (tmp_path / 'l.csv').write_text('x,y\n10,10\n')
    with pytest.raises(ValueError, match="one image's pixels, but would label both"):
        tiles(tmp_path, '*/*.tif', ann_file='l.csv', point_size=2)


def voc(size=(400, 200), extra=''):
    objects = ''.join(
        f'<object>\n <name> {name} </name>{extra}<bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>'
        f'<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>'
        for name, (x0, y0, x1, y1) in zip(('Oak', 'Pine'), BOXES, strict=True)
    )
    sides = '<size><width>{}</width><height>{}</height></size>'.format(*size)
    return f'<annotation><filename>renamed.jpg</filename>{sides}{objects}</annotation>'


def test_voc(read, tmp_path):
    part = '<part><name>crown</name><bndbox><xmin>1</xmin></bndbox></part>'
    named = voc().replace('<annotation>', '<annotation xmlns="urn:x">')
    for content in (voc(), voc((0, 0)), voc(extra=part), named, voc().encode('utf-16')):
        assert read('a.xml', content) == BOTH
    (tmp_path / 'a.xml').write_text(voc().replace('</name>', '</name><difficult>1</difficult>', 1))
    found = tiles(tmp_path, classes=KINDS, ann_file='a.xml', tile_size=400).get_data_info(0)
    assert [one['ignore_flag'] for one in found['instances']] == [1, 0]


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        (voc()[:-30], 'not valid XML'),
        (voc((200, 100)), r'at \(200, 100\) pixels'),
        (voc().replace('<ymax>150</ymax>', ''), 'object 2 has no bndbox/ymax'),
        (voc().replace('40.5', '40,5'), "'40,5' is not a plain number"),
    ],
)
def test_doubtful_voc_is_refused(read, content, message):
    with pytest.raises(ValueError, match=rf'a\.xml.*{message}'):
        read('a.xml', content)


YOLO = '0 0.063125 0.2 0.07625 0.2\n1 0.2875 0.675 0.075 0.15\n'


def test_yolo(read, tmp_path):
    outline = YOLO.splitlines()[0] + ' 0.9\n1 0.25 0.6 0.325 0.6 0.3 0.75\n'
    for content in (YOLO, '\ufeff' + YOLO.replace('\n', '\r\n\r\n').replace(' ', '\t'), outline):
        assert read('labels/a.txt', content) == BOTH
    assert read('labels/a.txt', YOLO, ('tree',), class_map={1: 'tree'}) == [(BOXES[1], 0)]
    # The tool's own list of names prevails over the order of the dataset's classes.
    swapped = [(BOXES[0], 1), (BOXES[1], 0)]
    (tmp_path / 'data.yaml').write_text('names: {0: pine, 1: oak}\n')
    assert read('labels/a.txt', YOLO) == swapped
    (tmp_path / 'labels/classes.txt').write_text('Oak\r\nPine\r\n')
    assert read('labels/a.txt', YOLO) == BOTH


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        (YOLO.replace('\n1', '\n2'), 'line 2: 2 is not the number of a class'),
        ('0 25 40 30 40\n', "25 is not a share of the image's side"),
        (YOLO[:-6], 'line 2 has 3 numbers'),
        (YOLO.replace('.', ','), 'not a plain number'),
    ],
)
def test_doubtful_yolo_is_refused(read, content, message):
    with pytest.raises(ValueError, match=rf'a\.txt.*{message}'):
        read('a.txt', content)


@pytest.mark.parametrize('pattern', ['{dir}/{stem}.json', 'labels/{dir}/{stem}.json'])
def test_labels_in_the_folders_of_their_scenes(tmp_path, pattern):
    for folder, left in (('north/2020', 10), ('south {stem}', 20)):
        write_scene(tmp_path / folder / 'a.tif', 100, 100)
        path = tmp_path / pattern.replace('{stem}', 'a').replace('{dir}', folder)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_labels(path, [box(left, 10, 50, 50)])
    assert scene_boxes(tiles(tmp_path, '**/a.tif', ann_file=pattern))[:, 0].tolist() == [10, 20]


def test_class_map_joins_renames_and_leaves_out(read, log):
    assert len(read('l.csv', CSV, ('tree',), class_map=dict(oak='tree', pnie='tree'))) == 1
    assert "class_map has ['pnie'], which no label is called" in log()
    assert read('l.csv', CSV, ('tree',), class_map=dict(OAK='tree', Pine='Tree')) == [
        (one, 0) for one in BOXES
    ]
    assert read('l.csv', CSV, class_map=dict(Oak=None)) == BOTH[1:]
    assert read('l.csv', CSV, class_map=dict(oak='pine', pine='oak')) == [
        (BOXES[0], 1),
        (BOXES[1], 0),
    ]
    with pytest.raises(ValueError, match="takes 'Oak' to 'three', which is not among"):
        read('l.csv', CSV, ('tree',), class_map=dict(Oak='three'))


def test_real_points_in_pixels_agree_with_those_on_the_map(real_data):
    options = dict(scenes='val/*.tif', point_size=2, tile_size=256)
    pixels, ground = (
        tiles(real_data / 'urban-trees', ann_file=f'{{dir}}/{{stem}}.{kind}', **options)
        for kind in ('csv', 'json')
    )
    assert len(scene_boxes(pixels)) > 1400
    np.testing.assert_allclose(scene_boxes(pixels), scene_boxes(ground), atol=1.01)
