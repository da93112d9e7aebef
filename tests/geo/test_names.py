"""Names with odd characters are read as they are, and a URL's token is never written down."""

import logging
import os
import shutil
import traceback
import warnings
import zipfile
from urllib.parse import quote

import numpy as np
import pyogrio
import pytest
import shapely
import torch
from mmengine.config import Config

import mmext
from mmext.cli import main
from mmext.core.tokens import hide_tokens_in_config
from mmext.demo import write_demo
from tests.support.runs import findings
from tests.support.scenes import (
    CRS,
    mosaic,
    on_map,
    scene_boxes,
    tiles,
    write_coco,
    write_mosaic,
    write_scene,
)

ODD = 'what? wow!; #1 [a]'
SECRET = 'hush0hush'
TOKEN = f'?sv=1&sig={SECRET}/{SECRET}%3D'


def write_vector(folder, suffix):
    folder.mkdir(exist_ok=True)
    wkb = shapely.to_wkb([on_map(shapely.box(1, 1, 9, 9))])
    pyogrio.raw.write(str(folder / f'l.{suffix}'), wkb, [], [], crs=CRS, geometry_type='Polygon')


@pytest.mark.parametrize('suffix', ['geojson', 'gpkg', 'shp', 'zip'])
@pytest.mark.parametrize('stem', [ODD, 'a;b', 'a!b', 'a?'])
def test_odd_characters_on_a_disk(tmp_path, stem, suffix):
    write_scene(tmp_path / stem / f'{stem}.tif', 64, 64)
    write_vector(tmp_path / 'plain', suffix.replace('zip', 'shp'))
    with zipfile.ZipFile(tmp_path / stem / f'{stem}.zip', 'w') as archive:
        for path in (tmp_path / 'plain').iterdir():
            archive.write(path, path.name)
            shutil.copy(path, tmp_path / stem / f'{stem}{path.suffix}')
    dataset = tiles(tmp_path, f'{stem}/*.tif', ann_file=f'{stem}/{{stem}}.{suffix}')
    assert scene_boxes(dataset).tolist() == [[1, 1, 9, 9]]
    assert dataset.get_data_info(0)['img_path'] == f'{tmp_path}/{stem}/{stem}.tif'


def test_odd_characters_in_a_url(tmp_path, server):
    pixels = write_scene(tmp_path / 'a;b!c?.tif', 64, 64, count=1)
    write_coco(tmp_path / 'a;b!c?.json', ['a;b!c?.tif'], [dict(bbox=[1, 1, 8, 8])])
    root = f'http://127.0.0.1:{server.port}{TOKEN}'
    dataset = tiles(root, 'a;b!c%3F.tif', ann_file='{stem}.json')
    np.testing.assert_array_equal(mosaic(dataset), pixels)
    assert scene_boxes(dataset).tolist() == [[1, 1, 9, 9]]


@pytest.mark.parametrize('form', ['GTIFF_DIR:1:{}.tif', 'GPKG:{}.gpkg:red', 'GPKG:"{}.gpkg":red'])
@pytest.mark.parametrize('listed', [False, True])
def test_subdatasets(tmp_path, form, listed):
    pixels = write_scene(tmp_path / 'x/a.tif', 64, 64)
    for table, content in dict(other=pixels + 1, red=pixels).items():
        options = dict(RASTER_TABLE=table, APPEND_SUBDATASET='YES', TILE_FORMAT='PNG')
        write_scene(tmp_path / 'x/a.gpkg', pixels=content, driver='GPKG', **options)
    write_coco(tmp_path / 'a.json', ['a.tif'], [dict(bbox=[1, 1, 8, 8])])
    (tmp_path / 'list.txt').write_text(form.format('x/a'))
    scenes = 'list.txt' if listed else form.format('x/a')
    dataset = tiles(tmp_path, scenes, bands=[1, 2, 3], ann_file='{stem}.json')
    np.testing.assert_array_equal(mosaic(dataset), pixels)
    assert scene_boxes(dataset).tolist() == [[1, 1, 9, 9]]
    with pytest.raises(FileNotFoundError, match=r'no scene matches .*x/b\.'):
        tiles(tmp_path, form.format('x/b'))


def test_hdf5_subdataset_is_no_url(tmp_path):
    with pytest.raises(FileNotFoundError, match=f'HDF5:"{tmp_path}/a.h5"://red'):
        tiles(tmp_path, 'HDF5:"a.h5"://red')


def test_file_name_that_is_not_utf_8(tmp_path):
    write_scene(tmp_path / 'a.tif', 64, 64)
    write_vector(tmp_path, 'gpkg')
    for name in ('a.tif', 'l.gpkg'):
        shutil.copy(tmp_path / name, tmp_path / (os.fsdecode(b'for\xeat') + name[1:]))
    with pytest.raises(ValueError, match=r'for\\xeat\.tif has a name that is not UTF-8.*rename'):
        tiles(tmp_path)
    with pytest.raises(ValueError, match=r'for\\xeat\.gpkg has a name that is not UTF-8'):
        tiles(tmp_path, 'a.tif', ann_file=os.fsdecode(b'for\xeat.gpkg'))


@pytest.fixture
def refusal(caplog, capfd, log):
    """Runs an action that must fail, and gives its message once nothing has shown the token."""

    def run(action):
        caplog.set_level(logging.INFO, 'rasterio')
        with warnings.catch_warnings(record=True) as heard, pytest.raises(Exception) as error:
            warnings.simplefilter('always')
            action()
        shown = [*traceback.format_exception(error.value), *capfd.readouterr(), caplog.text, log()]
        assert SECRET not in ' '.join(shown + [str(warning.message) for warning in heard])
        return str(error.value)

    return run


@pytest.mark.parametrize('status', [403, 500])
def test_refusal_names_the_file_and_the_status(tmp_path, server, refusal, status):
    write_scene(tmp_path / 'a.tif', 2000, 600, tiled=True)
    root = f'http://user:{SECRET}@127.0.0.1:{server.port}'
    dataset = tiles('', f'{root}/a.tif{TOKEN}', cache=dict(size=0))
    write_mosaic(tmp_path / 'all.vrt', [f'/vsicurl/{root}/c.tif?sig={SECRET}'], 64)
    server.fail(10_000, status)
    actions = {
        'a.tif': lambda: dataset[len(dataset) - 1],
        'b.tif': lambda: tiles('', f'{root}/b.tif{TOKEN}'),
        'b c.tif': lambda: tiles('', f'{root}/b c.tif?{SECRET}'),
        'd.tif': lambda: tiles('', f'/vsicurl?url={quote(f"{root}/d.tif{TOKEN}", safe="")}'),
        'all.vrt': lambda: tiles(tmp_path, 'all.vrt')[0],
        'l.json': lambda: tiles(tmp_path, ann_file=f'{root}/l.json{TOKEN}'),
        'l.gpkg': lambda: tiles(tmp_path, ann_file=f'{root}/l.gpkg{TOKEN}'),
    }
    for name, action in actions.items():
        message = refusal(action)
        assert name in message and f'code: {status}' in message


def test_other_errors_leave_the_token_out(tmp_path, server, refusal):
    write_scene(tmp_path / 'a.tif', 600, 600, tiled=True)
    shutil.copy(tmp_path / 'a.tif', tmp_path / 'cut.tif')
    os.truncate(tmp_path / 'cut.tif', 100_000)
    (tmp_path / 'text.tif').write_text('no raster')
    root = f'http://127.0.0.1:{server.port}/{TOKEN}'
    assert 'a.tif has no band 9' in refusal(lambda: tiles(root, 'a.tif', bands=[9]))
    assert 'a.tif' in refusal(lambda: tiles(root, 'a.tif', filter_cfg=dict(min_size=999)))
    assert 'text.tif cannot be opened' in refusal(lambda: tiles(root, 'text.tif'))
    assert 'cut.tif: cannot read' in refusal(lambda: tiles(root, 'cut.tif')[24])
    assert SECRET not in repr(tiles(root, 'a.tif')[0])


@pytest.mark.parametrize('query', ["name*=UTF-8''a.tif", 'kind=attachment; name=a.tif'])
def test_token_after_a_quote_or_a_space(tmp_path, server, refusal, query):
    url = f'http://127.0.0.1:{server.port}/a.tif?{query}&sig={SECRET}'
    assert 'a.tif cannot be opened' in refusal(lambda: tiles('', url))
    config = Config(dict(dataset=dict(scenes=[url])))
    hide_tokens_in_config(config)
    assert config.dataset.scenes == [url] and "a.tif?TOKEN_HIDDEN'" in config.pretty_text
    assert SECRET not in config.pretty_text


@pytest.mark.slow
def test_nothing_that_a_job_writes_has_the_token(tmp_path, server, capfd):
    config = Config.fromfile(write_demo(tmp_path, epochs=1))
    good = sorted((tmp_path / 'data/park').glob('*.tif'))[0]
    shutil.copy(good, tmp_path / 'cut.tif')
    os.truncate(tmp_path / 'cut.tif', good.stat().st_size // 2)
    urls = [
        f'http://127.0.0.1:{server.port}/{name}{TOKEN}'
        for name in (good.relative_to(tmp_path), 'cut.tif')
    ]
    sources = config.train_dataloader.dataset.datasets
    sources[0].scenes, sources[1].indices = urls, 4
    config.train_dataloader.update(num_workers=0, persistent_workers=False)
    config.val_dataloader.dataset.update(scenes=urls[0], ann_file='park/{stem}.geojson')
    config.resilience = dict(max_bad_samples=1000)
    config.dump(tmp_path / 'signed.py')
    out = tmp_path / 'out'

    assert main(['train', str(tmp_path / 'signed.py'), '--work-dir', str(out)]) == 0
    assert main(['report', str(out), '-o', str(out / 'report.html')]) == 0
    mmext.predict_scenes(config, out / 'epoch_1.pth', urls[0], out / 'found.geojson', 0)
    assert main(['check', str(tmp_path / 'signed.py'), '--data']) == 1

    (found,) = (finding for finding in findings(out) if finding['kind'] == 'bad_sample')
    assert found['files'] == [urls[1].removesuffix(TOKEN)]
    assert (
        urls[0].removesuffix(TOKEN)
        in torch.load(out / 'epoch_1.pth', weights_only=False)['meta']['cfg']
    )
    files = [path for path in out.rglob('*') if path.is_file()]
    assert len(files) > 8 and [path for path in files if SECRET.encode() in path.read_bytes()] == []
    assert SECRET not in ''.join(capfd.readouterr())
    with pytest.raises(ValueError, match=r'has lost its token.*use the original config'):
        main(['train', str(out / 'signed.py'), '--work-dir', str(tmp_path / 'again')])
