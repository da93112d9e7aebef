"""Servers on loopback: one that serves files by range and can be made to misbehave, and MinIO."""

import hmac
import http.client
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from mmext.dist.env import free_port

from .ranks import context, wait_until

DROP, STALL, CUT = -1, -2, -3  # Faults other than a status: no answer, a late one, and half of one.
EXPIRED = b'<?xml version="1.0"?><Error><Code>ExpiredToken</Code><Message>The provided token has expired.</Message></Error>'  # noqa: E501


class Server:
    """Serves ``root``, or passes requests on to the server at the port ``behind``.

    With ``key``, a request needs that as its header X-Key.

    The shortest session of MinIO's lasts 15 minutes. So a request with the session token 'old' is
    served from ``root`` instead, until ``expired`` is set, and then refused as S3 refuses it.
    """

    def __init__(self, root, latency=0.0, behind=None, key=None):
        self.root, self.latency, self.behind, self.key = Path(root), latency, behind, key
        self._log = self.root / 'requests.log'
        self._port, self._faults, self._fault, self.expired, self.busy, self.most_busy = (
            context.Value('i', 0) for _ in range(6)
        )

    def __enter__(self):
        self.forget()
        process = context.Process(target=self._serve, daemon=True)
        process.start()
        self._process, self.port = process, wait_until(lambda: self._port.value)
        return self

    def __exit__(self, *_):
        self._process.kill()

    def fail(self, times, fault):
        self._fault.value, self._faults.value = fault, times

    def forget(self):
        self._log.write_text('')

    def requests(self):
        """The path, the first byte and the length of each answer."""
        lines = (line.rsplit(' ', 2) for line in self._log.read_text().splitlines())
        return [(path, int(start), int(length)) for path, start, length in lines]

    def _answer(self, request):
        path = unquote(urlsplit(request.path).path)
        span = re.fullmatch(r'bytes=(\d+)-(\d+)', request.headers.get('Range', ''))
        start = int(span[1]) if span else 0
        with self._faults.get_lock():
            fault = self._fault.value if self._faults.value > 0 else 0
            self._faults.value -= bool(fault)
        with self.busy.get_lock():
            self.busy.value += 1
            self.most_busy.value = max(self.most_busy.value, self.busy.value)
        time.sleep(60 if fault == STALL else self.latency)
        with self.busy.get_lock():
            self.busy.value -= 1

        has_old_token = request.headers.get('x-amz-security-token') == 'old'
        if fault > 0 or fault in (DROP, STALL):
            status, headers, body = fault, {}, b''
        elif has_old_token and self.expired.value:
            status, headers, body = 400, {}, EXPIRED
        elif self.behind and not has_old_token:
            status, headers, body = self._pass_on(request)
        else:
            status, headers, body = self._read(self.root / path.lstrip('/'), span, request)
        with self._log.open('a') as log:
            print(path, start, len(body), file=log)
        request.close_connection = fault != 0
        if status > 0:
            request.send_response(status)
            for name, value in ({'Content-Length': len(body)} | headers).items():
                request.send_header(name, str(value))
            request.end_headers()
            if request.command == 'GET':
                request.wfile.write(body[: len(body) // 2] if fault == CUT else body)

    def _read(self, path, span, request):
        if not path.is_file():
            return 404, {}, b''
        since = request.headers.get('If-Unmodified-Since')
        if since and int(path.stat().st_mtime) > parsedate_to_datetime(since).timestamp():
            return 412, {}, b''
        if self.key and request.headers.get('X-Key') != self.key:
            return 403, {}, b''
        size = path.stat().st_size
        if request.command == 'HEAD':
            return 200, {'Content-Length': size, 'Accept-Ranges': 'bytes'}, b''
        start, last = map(int, span.groups()) if span else (0, size - 1)
        with path.open('rb') as file:
            body = os.pread(file.fileno(), last + 1 - start, start)
        ranged = {'Content-Range': f'bytes {start}-{start + len(body) - 1}/{size}'}
        return (206, ranged, body) if span else (200, {}, body)

    def _pass_on(self, request):
        connection = http.client.HTTPConnection('127.0.0.1', self.behind, timeout=30)
        connection.request(request.command, request.path, headers=dict(request.headers))
        answer = connection.getresponse()
        return answer.status, dict(answer.getheaders()), answer.read()

    def _serve(server):
        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = 'HTTP/1.1', True

            def do_GET(self):
                server._answer(self)

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        class Listener(ThreadingHTTPServer):
            request_queue_size = 256

            def handle_error(self, *_):  # A client has hung up.
                pass

        listener = Listener(('127.0.0.1', 0), Handler)
        server._port.value = listener.server_port
        listener.serve_forever()


def minio_program():
    return shutil.which('minio', path=f'{sys.base_prefix}/bin{os.pathsep}{os.environ["PATH"]}')


@contextmanager
def minio(folder, key, secret):
    """An S3 server that checks signatures. Gives its port."""
    port = free_port()
    settings = dict(ROOT_USER=key, ROOT_PASSWORD=secret, UPDATE='off', BROWSER='off', CI_CD='1')
    process = subprocess.Popen(
        [minio_program(), 'server', '--quiet', '--address', f'127.0.0.1:{port}', folder / 'disk'],
        env={f'MINIO_{name}': value for name, value in settings.items()} | dict(HOME=str(folder)),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )

    def is_ready():
        with suppress(OSError):
            connection = http.client.HTTPConnection('127.0.0.1', port, timeout=5)
            connection.request('GET', '/minio/health/cluster')
            return connection.getresponse().status == 200

    try:
        wait_until(is_ready)
        yield port
    finally:
        process.kill()
        process.wait()


def s3_put(port, key, secret, path, body=b''):
    """Make a bucket or an object, with AWS Signature Version 4."""
    now, path = time.strftime('%Y%m%dT%H%M%SZ', time.gmtime()), quote(f'/{path}')
    digest, scope = sha256(body).hexdigest(), f'{now[:8]}/us-east-1/s3/aws4_request'
    headers = {'host': f'127.0.0.1:{port}', 'x-amz-content-sha256': digest, 'x-amz-date': now}
    listed, names = ''.join(f'{k}:{v}\n' for k, v in headers.items()), ';'.join(headers)
    request = sha256(f'PUT\n{path}\n\n{listed}\n{names}\n{digest}'.encode()).hexdigest()
    signature = f'AWS4{secret}'.encode()
    for part in (*scope.split('/'), f'AWS4-HMAC-SHA256\n{now}\n{scope}\n{request}'):
        signature = hmac.digest(signature, part.encode(), 'sha256')
    fields = f'Credential={key}/{scope},SignedHeaders={names},Signature={signature.hex()}'
    connection = http.client.HTTPConnection('127.0.0.1', port, timeout=60)
    connection.request(
        'PUT', path, body, headers | dict(authorization=f'AWS4-HMAC-SHA256 {fields}')
    )
    answer = connection.getresponse()
    assert answer.status == 200, answer.read()


class Stall:
    """A relay to the server at port ``behind``, which can hold an upload up halfway."""

    def __init__(self, behind):
        self._behind, self._name = behind, None
        self.reached, self.released = threading.Event(), threading.Event()
        self._listener = socket.create_server(('127.0.0.1', 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def hold(self, name):
        self._name, self.reached, self.released = name, threading.Event(), threading.Event()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(('127.0.0.1', self._behind))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target):
        allowed = None  # The bytes that may still pass, once the upload has begun.
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := source.recv(4096):
                if self._name and re.match(rf'PUT \S*/{self._name} '.encode(), data):
                    allowed, self._name = 4096, None
                target.sendall(data)
                if allowed is not None and (allowed := allowed - len(data)) < 0:
                    self.reached.set()
                    if not self.released.wait(30):
                        break
                    allowed = None
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
