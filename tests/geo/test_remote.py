"""Scenes behind servers on loopback: HTTP, and MinIO as S3, with latency and with faults."""

import base64
import os
import time
from collections import Counter

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from mmengine.dist import barrier
from shapely import Point
from torch.utils.data import DataLoader

import mmext
from mmext.geo.cache.prefetch import prefetch_threads
from tests.support import servers
from tests.support.ranks import run_ranks
from tests.support.scenes import TRANSFORM, cut, mosaic, tiles, write_labels, write_scene
from tests.support.servers import CUT, DROP, STALL, Server

KEY, SECRET = 'tester', 'not-a-real-secret'
COG = dict(driver='COG', compress='deflate', level=1)
pytestmark = pytest.mark.usefixtures('no_pauses_and_no_proxy')


@pytest.fixture
def pixels(tmp_path):
    return write_scene(tmp_path / 'bucket/a b.tif', 1200, 1100, count=1, tiled=True)


def url(server, name='a%20b.tif?token=1'):
    return f'http://127.0.0.1:{server.port}/bucket/{name}'


def window_and_image(sample):
    return sample['window'], sample['img']


def test_http_reads_only_what_it_needs(tmp_path, server, pixels):
    write_labels(tmp_path / 'a b.json', [Point(9, 9)])
    dataset = tiles(tmp_path, url(server), ann_file='{stem}.json', point_size=4)
    assert len(dataset[0]['instances']) == 1
    assert sum(length for *_, length in server.requests()) < pixels.nbytes / 2
    # The parent has used its connections, which the workers must not share.
    for sample in DataLoader(dataset, None, num_workers=2, collate_fn=window_and_image, timeout=60):
        np.testing.assert_array_equal(sample[1], cut(pixels, sample[0]))


def test_scene_without_a_label_file_on_the_server(tmp_path, server, log):
    for stem in 'ab':
        write_scene(tmp_path / f'{stem}.tif', 64, 64)
    write_labels(tmp_path / 'a.json', [Point(9, 9)])
    labels = f'http://127.0.0.1:{server.port}/{{stem}}.json'
    assert len(tiles(tmp_path, ann_file=labels, point_size=4)) == 2
    assert '1 objects; 1 scenes without a label file' in log()


@pytest.mark.parametrize('options', [{}, dict(resolution=1.0)])
def test_a_cog_is_opened_in_two_requests(tmp_path, server, options):
    write_scene(tmp_path / 'bucket/a.tif', 1100, 1100, **COG)
    dataset = tiles('', url(server, 'a.tif'), **options)
    assert len(server.requests()) <= 2
    np.testing.assert_array_equal(mosaic(dataset), mosaic(tiles(tmp_path, 'bucket', **options)))
    assert {path for path, *_ in server.requests()} == {'/bucket/a.tif'}


def test_sidecars_of_any_other_scene_still_count(tmp_path, server):
    options = dict(tiled=True, profile='BASELINE', nodata=7)  # Only the .aux.xml has the rest.
    write_scene(tmp_path / 'bucket/a.tif', 600, 600, **options)
    scene = tiles('', url(server, 'a.tif')).readers[0].scene
    assert (scene.grid.transform, scene.nodata) == (TRANSFORM, 7)


def read_an_epoch(rank, root, urls, workers):
    dataset = tiles('', urls, tile_size=400, overlap=100)
    truth = {u: rasterio.open(root / u.split('/', 3)[3]).read().transpose(1, 2, 0) for u in urls}
    sampler, seen = mmext.TileSampler(dataset, seed=0), []
    options = dict(num_workers=workers, collate_fn=list, timeout=60 * bool(workers))
    for batch in DataLoader(dataset, 2, sampler=sampler, **options):
        for sample in batch:
            expected = cut(truth[sample['img_path']], sample['window'])
            np.testing.assert_array_equal(sample['img'], expected)
            seen.append(sample['sample_idx'])
    assert seen == list(sampler)
    barrier()
    return dataset.cache_counters()['misses']


@pytest.mark.parametrize(('ranks', 'workers', 'side'), [(1, 0, 512), (2, 2, 512), (2, 0, 256)])
@pytest.mark.slow
@pytest.mark.stack
def test_each_block_is_fetched_once_a_machine_and_many_at_once(tmp_path, ranks, workers, side):
    for number in range(3):
        write_scene(
            tmp_path / f'bucket/{number}.tif', 2048, 1536, 1, seed=number, blocksize=side, **COG
        )
    with Server(tmp_path, latency=0.15) as server:
        urls = [url(server, f'{number}.tif') for number in range(3)]
        assert run_ranks(read_an_epoch, ranks, tmp_path, urls, workers) == [3 * 12] * ranks
        assert server.most_busy.value >= 10
        # GDAL rounds a range to 16 KiB, so neighbours share their edges, but not their middles.
        middles = Counter()
        for number in range(3):
            with rasterio.open(tmp_path / f'bucket/{number}.tif') as raster:
                for (row, col), _ in raster.block_windows(1):
                    start = int(raster.get_tag_item(f'BLOCK_OFFSET_{col}_{row}', 'TIFF', bidx=1))
                    middle = start + raster.block_size(1, row, col) // 2
                    middles[number, row, col] = sum(
                        path == f'/bucket/{number}.tif' and first <= middle < first + length
                        for path, first, length in server.requests()
                    )
    assert set(middles.values()) == {1}


def test_a_fork_while_blocks_are_on_their_way(tmp_path):
    pixels = write_scene(tmp_path / 'bucket/a.tif', 2048, 2048, 1, **COG)
    with Server(tmp_path, latency=0.2) as server:
        dataset = tiles('', url(server, 'a.tif'), tile_size=512)
        dataset[next(iter(mmext.TileSampler(dataset, seed=0)))]
        options = dict(num_workers=2, collate_fn=window_and_image, timeout=60)
        for window, image in DataLoader(dataset, None, **options):
            np.testing.assert_array_equal(image, cut(pixels, window))


def cloud_url(scheme, port, monkeypatch):
    """Each has all that it needs, so GDAL looks nowhere else for credentials."""
    host = f'127.0.0.1:{port}'
    key = base64.b64encode(SECRET.encode()).decode()
    settings = dict(
        http={},
        s3=dict(
            AWS_NO_SIGN_REQUEST='YES',
            AWS_HTTPS='NO',
            AWS_VIRTUAL_HOSTING='FALSE',
            AWS_S3_ENDPOINT=host,
        ),
        gs=dict(GS_NO_SIGN_REQUEST='YES', CPL_GS_ENDPOINT=f'http://{host}/'),
        az=dict(
            AZURE_STORAGE_CONNECTION_STRING='DefaultEndpointsProtocol=http;'
            f'AccountName={KEY};AccountKey={key};BlobEndpoint=http://{host};'
        ),
    )
    for name, value in settings[scheme].items():
        monkeypatch.setenv(name, value)
    return f'http://{host}/bucket/a%20b.tif' if scheme == 'http' else f'{scheme}://bucket/a b.tif'


def fails_and_recovers(server, scene, pixels, fault):
    server.fail(2, fault)
    dataset = tiles('', scene)
    server.fail(2, fault)
    np.testing.assert_array_equal(dataset[0]['img'], pixels[:128, :128])
    server.fail(10_000, fault)
    with pytest.raises(OSError, match=r'b\.tif.*: cannot read the window'):
        dataset[len(dataset) - 1]
    dataset.expect(np.arange(len(dataset)), 1)
    dataset[0]  # It is in the cache. The threads that it sends ahead fail, and must do no harm.
    prefetch_threads().stop()
    server.fail(0, fault)
    np.testing.assert_array_equal(mosaic(dataset), pixels)


@pytest.mark.parametrize('fault', [503, 429, 403, DROP, CUT])
@pytest.mark.parametrize('scheme', ['http', 's3', 'gs', 'az'])
def test_server_that_fails_and_recovers(server, pixels, monkeypatch, scheme, fault):
    fails_and_recovers(server, cloud_url(scheme, server.port, monkeypatch), pixels, fault)


@pytest.mark.parametrize('view', ['plain', 'warped', 'vrt'])
def test_an_outage_while_blocks_are_looked_up_gives_no_blank_pixels(tmp_path, server, view):
    # The places of its 40,000 blocks take more than the header that GDAL reads at first.
    layout = dict(tiled=True, blockxsize=16, blockysize=16)
    write_scene(tmp_path / 'bucket/a.tif', 3200, 3200, 1, **layout)
    options = dict(tile_size=512, resolution=0.51 if view == 'warped' else None)
    local, scene = tiles(tmp_path, 'bucket', **options), url(server, 'a.tif')
    if view == 'vrt':
        rasterio.shutil.copy(f'/vsicurl/{scene}', scene := tmp_path / 'a.vrt', driver='VRT')
    dataset = tiles('', scene, **options)
    dataset[0]
    server.fail(10**6, 403)
    with pytest.raises(OSError, match='cannot read the window'):
        dataset[30]
    server.fail(0, 403)
    np.testing.assert_array_equal(dataset[30]['img'], local[30]['img'])


def test_blocks_that_the_file_leaves_out_are_blank(tmp_path, server):
    pixels = np.zeros((1100, 1100, 2), np.uint8)
    pixels[600:, 700:] = 9
    write_scene(tmp_path / 'bucket/a.tif', pixels=pixels, sparse_ok=True, blocksize=256, **COG)
    np.testing.assert_array_equal(mosaic(tiles('', url(server, 'a.tif'))), pixels)


def survives_a_stall(server, scene, pixels, monkeypatch):
    monkeypatch.setenv('GDAL_HTTP_LOW_SPEED_TIME', '1')
    dataset = tiles('', scene)
    server.fail(1, STALL)
    began = time.monotonic()
    np.testing.assert_array_equal(mosaic(dataset), pixels)
    assert server.busy.value == 1 and time.monotonic() - began < 50  # The stall is not over.


def test_server_that_stalls(server, pixels, monkeypatch):
    survives_a_stall(server, url(server), pixels, monkeypatch)


def test_missing_url(server):
    with pytest.raises(OSError, match=r'cannot be opened as a raster: .*404'):
        tiles('', url(server))


def test_remote_index_is_shared_but_not_stored(tmp_path, server, pixels, log):
    config = dict(type='CachedRasterDataset', scenes=url(server), pipeline=[mmext.LoadRasterTile()])
    np.testing.assert_array_equal(mosaic(mmext.SharedDataset(config, tmp_path / 'index')), pixels)
    assert 'would go unnoticed' in log() and 'for itself' not in log()
    assert not list((tmp_path / 'index').iterdir())


@pytest.fixture(scope='module')
def minio(tmp_path_factory):
    if not servers.minio_program():
        pytest.skip('minio is not installed')
    with servers.minio(tmp_path_factory.mktemp('minio'), KEY, SECRET) as port:
        servers.s3_put(port, KEY, SECRET, 'bucket')
        yield port


class S3:
    """MinIO behind a server that adds faults. GDAL reads the credentials from a file."""

    def __init__(self, server, folder, monkeypatch):
        self.server, self._credentials = server, folder / 'credentials'
        name = f'bucket/{folder.name} b.tif'
        self.scene, self.pixels = f's3://{name}', write_scene(folder / name, 1200, 1100, 1, **COG)
        servers.s3_put(server.behind, KEY, SECRET, name, (folder / name).read_bytes())
        self.log_in(SECRET)
        for variable in [name for name in os.environ if name.startswith('AWS_')]:
            monkeypatch.delenv(variable)
        cloud_url('s3', server.port, monkeypatch)
        monkeypatch.delenv('AWS_NO_SIGN_REQUEST')
        monkeypatch.setenv('CPL_AWS_CREDENTIALS_FILE', str(self._credentials))
        monkeypatch.setenv('AWS_CONFIG_FILE', str(folder / 'no config'))

    def log_in(self, secret, token=None):
        part = self._credentials.with_suffix('.part')
        lines = ['[default]', f'aws_access_key_id={KEY}', f'aws_secret_access_key={secret}']
        part.write_text('\n'.join(lines + [f'aws_session_token={token}'] * bool(token)) + '\n')
        part.replace(self._credentials)


@pytest.fixture
def s3(minio, tmp_path, monkeypatch):
    with Server(tmp_path, behind=minio) as server:
        yield S3(server, tmp_path, monkeypatch)


def test_s3_opens_in_two_requests_and_gives_the_pixels(s3):
    dataset = tiles('', s3.scene)
    assert len(s3.server.requests()) <= 2
    options = dict(num_workers=2, collate_fn=window_and_image, timeout=60)
    for window, image in DataLoader(dataset, None, sampler=mmext.TileSampler(dataset), **options):
        np.testing.assert_array_equal(image, cut(s3.pixels, window))


@pytest.mark.parametrize('fault', [500, DROP, CUT])
def test_s3_that_fails_and_recovers(s3, fault):
    fails_and_recovers(s3.server, s3.scene, s3.pixels, fault)


def test_scene_without_a_label_file_in_the_bucket(s3):
    with pytest.raises(FileNotFoundError, match='no label file matches'):
        tiles('', s3.scene, ann_file='s3://bucket/labels/{stem}.json')


def test_s3_object_that_is_replaced_is_named(s3, tmp_path):
    dataset, name = tiles('', s3.scene), s3.scene.removeprefix('s3://')
    dataset[0]
    time.sleep(3)  # S3's times are in whole seconds.
    servers.s3_put(s3.server.behind, KEY, SECRET, name, (tmp_path / name).read_bytes())
    with pytest.raises(OSError, match=r'\.tif has been replaced'):
        dataset[len(dataset) - 1]


def test_s3_that_stalls(s3, monkeypatch):
    survives_a_stall(s3.server, s3.scene, s3.pixels, monkeypatch)


def test_s3_names_a_wrong_secret_and_a_missing_key(s3):
    with pytest.raises(OSError, match=r'none\.tif cannot be opened.*(404|does not exist)'):
        tiles('', 's3://bucket/none.tif')
    s3.log_in('wrong')
    with pytest.raises(OSError, match=r'cannot be opened.*(signature|Signature)'):
        tiles('', s3.scene)


@pytest.mark.parametrize('noticed', [False, True])
def test_s3_credentials_that_expire_and_are_renewed(s3, noticed):
    s3.log_in(SECRET, 'old')
    dataset = tiles('', s3.scene)
    dataset[0]
    s3.server.expired.value = 1
    if noticed:
        with pytest.raises(OSError, match=r'cannot read the window.*token has expired'):
            dataset[len(dataset) - 1]
    s3.log_in(SECRET)
    np.testing.assert_array_equal(mosaic(dataset), s3.pixels)
