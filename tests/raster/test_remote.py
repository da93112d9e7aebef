"""Scenes behind a loopback server that answers range requests, and sometimes fails."""

import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from shapely import Point
from torch.utils.data import DataLoader

from tests.support.ranks import context, wait_until
from tests.support.scenes import cut, mosaic, tiles, write_labels, write_scene


def serve(root, state):
    """``state`` holds the port, the failures to come, their status, and the bytes sent."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = 'HTTP/1.1'

        def do_GET(self):
            path = root / unquote(urlsplit(self.path).path).lstrip('/')
            if not path.is_file():
                return self.send_error(404)
            if state[1] > 0:
                state[1] -= 1
                self.close_connection = True
                return state[2] and self.send_error(state[2])
            body = whole = path.read_bytes()
            span = re.fullmatch(r'bytes=(\d+)-(\d+)', self.headers.get('Range', ''))
            self.send_response(206 if span else 200)
            if span:
                start = int(span[1])
                body = whole[start : int(span[2]) + 1]
                self.send_header(
                    'Content-Range', f'bytes {start}-{start + len(body) - 1}/{len(whole)}'
                )
            self.send_header('Content-Length', str(len(body)))
            self.end_headers()
            if self.command == 'GET':
                state[3] += len(body)
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(('127.0.0.1', 0), Handler)
    state[0] = server.server_port
    server.serve_forever()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv('NO_PROXY', '127.0.0.1')
    monkeypatch.setattr('mmext.raster.scenes.network._RETRY_PAUSES', (0, 0, 0))
    state = context.RawArray('q', 4)
    process = context.Process(target=serve, args=(tmp_path, state), daemon=True)
    process.start()
    wait_until(lambda: state[0])
    yield state
    process.kill()


@pytest.fixture
def pixels(tmp_path):
    return write_scene(tmp_path / 'bucket/a b.tif', 1200, 1100, count=1, tiled=True)


def url(server):
    return f'http://127.0.0.1:{server[0]}/bucket/a%20b.tif?token=1'


def test_http_reads_only_what_it_needs(tmp_path, server, pixels):
    write_labels(tmp_path / 'a b.json', [Point(9, 9)])
    dataset = tiles(tmp_path, url(server), ann_file='{stem}.json', point_size=4)
    assert len(dataset[0]['instances']) == 1 and server[3] < pixels.nbytes / 2
    # The parent has used its connection, which the workers must not share.
    for sample in DataLoader(dataset, None, num_workers=2, collate_fn=window_and_image, timeout=60):
        np.testing.assert_array_equal(sample[1], cut(pixels, sample[0]))


def window_and_image(sample):
    return sample['window'], sample['img']


def test_s3(server, pixels, monkeypatch):
    # Unsigned, so that GDAL looks nowhere for credentials.
    settings = dict(NO_SIGN_REQUEST='YES', HTTPS='NO', VIRTUAL_HOSTING='FALSE')
    for name, value in dict(settings, S3_ENDPOINT=f'127.0.0.1:{server[0]}').items():
        monkeypatch.setenv(f'AWS_{name}', value)
    np.testing.assert_array_equal(mosaic(tiles('', 's3://bucket/a b.tif')), pixels)


@pytest.mark.parametrize('status', [503, 0])
def test_server_that_fails_and_recovers(server, pixels, status):
    server[1:3] = 2, status
    dataset = tiles('', url(server))
    server[1] = 2
    dataset[0]
    server[1] = 10_000
    with pytest.raises(OSError, match=r'a%20b\.tif.*: cannot read the window'):
        dataset[len(dataset) - 1]
    server[1] = 0
    np.testing.assert_array_equal(mosaic(dataset), pixels)


def test_missing_url(server):
    with pytest.raises(OSError, match=r'cannot be opened as a raster: .*404'):
        tiles('', url(server))
