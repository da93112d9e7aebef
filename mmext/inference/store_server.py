"""The key-value store of a run's processes. A client must know the job's secret.

torch's own store would let in whoever can reach its port, who could then write into the map.
"""

import os
import secrets
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError, get_context
from multiprocessing.connection import (
    Client,
    Connection,
    Listener,
    answer_challenge,
    deliver_challenge,
)
from pathlib import Path

from mmext.core.processes import die_with_parent

SECRET_VARIABLE = 'MMEXT_SECRET'
LOOPBACK = '127.0.0.1'
_PATIENCE = 600  # Seconds, for the first process to start or to give a value.


class StoreClient:
    """A connection to the store, with the methods of torch's stores that mmext uses."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()

    def set(self, key: str, value: str | bytes) -> None:
        self._ask('set', key, value.encode() if isinstance(value, str) else value)

    def add(self, key: str, amount: int) -> int:
        return int(self._ask('add', key, b'%d' % amount))

    def get(self, key: str) -> bytes:
        """Waits until the key has a value."""
        return self._ask('get', key)

    def delete_key(self, key: str) -> None:
        self._ask('delete', key)

    def _ask(self, action: str, key: str, value: bytes = b'') -> bytes:
        with self._lock:
            self._connection.send_bytes(b'\0'.join([action.encode(), key.encode(), value]))
            if not self._connection.poll(_PATIENCE):
                raise ConnectionError(f'the first process has not answered for {_PATIENCE} s')
            return self._connection.recv_bytes()


class _Server:
    """Runs in a separate process, so that the helpers' requests do not slow the leader down."""

    def __init__(self, secret: bytes) -> None:
        self._secret, self._changed = secret, threading.Condition()
        self._values: dict[bytes, bytes] = {}

    def run(self, listener: Listener) -> None:
        die_with_parent()
        # After Ctrl-C, the leader still needs the store to dismiss the helpers.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        while True:
            threading.Thread(target=self._serve, args=(listener.accept(),)).start()

    def _serve(self, connection: Connection) -> None:
        with connection, suppress(AuthenticationError, EOFError, OSError):
            # Not in accept(), where a client that says nothing would hold up all others.
            deliver_challenge(connection, self._secret)
            answer_challenge(connection, self._secret)
            while True:
                connection.send_bytes(self._answer(*connection.recv_bytes().split(b'\0', 2)))

    def _answer(self, action: bytes, key: bytes, value: bytes) -> bytes:
        with self._changed:
            if action == b'get':
                self._changed.wait_for(lambda: key in self._values)
                return self._values[key]
            if action == b'add':
                value = b'%d' % (int(self._values.get(key, 0)) + int(value))
            self._values[key] = value
            if action == b'delete':
                del self._values[key]
            self._changed.notify_all()
        return value if action == b'add' else b''


@contextmanager
def hosting(port: int, secret: str, is_one_machine: bool) -> Iterator[int]:
    """Serves the store during the block. Yields the port: any free one if ``port`` is 0."""
    try:
        listener = Listener((LOOPBACK if is_one_machine else '', port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise OSError(
            f'port {port} cannot be used ({error.strerror}): give another, as PORT or MASTER_PORT'
        ) from error
    with listener:
        port = int(listener.address[1])
        server = get_context('fork').Process(target=_Server(secret.encode()).run, args=(listener,))
        server.start()
    try:
        yield port
    finally:
        server.kill()
        server.join()


def join(address: str, port: int, secret: str) -> StoreClient:
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return StoreClient(Client((address, port), authkey=secret.encode()))
        except AuthenticationError:
            raise ValueError(
                f'the process at {address}:{port} has another secret. Give all machines the same '
                f'{SECRET_VARIABLE}, of 32 random letters, or the same {_secret_file()}'
            ) from None
        except OSError:  # The first process, or its machine, has yet to start.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def _secret_file() -> Path:
    return Path(os.environ.get('XDG_CONFIG_HOME') or Path.home() / '.config', 'mmext/secret')


def users_secret() -> str:
    """The user's secret. Machines that share the home folder share it too."""
    if secret := os.environ.get(SECRET_VARIABLE):
        return secret
    path = _secret_file()
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # A temporary file is private to its owner. If processes race, the first link wins.
            with tempfile.NamedTemporaryFile('w', dir=path.parent) as new:
                print(secrets.token_hex(), file=new, flush=True)
                with suppress(FileExistsError):
                    os.link(new.name, path)
        return path.read_text().strip()
    except OSError as error:
        raise OSError(
            f"the job's secret cannot be kept in {path} ({error.strerror}): set {SECRET_VARIABLE} "
            'to the same 32 random letters for all its processes'
        ) from error
