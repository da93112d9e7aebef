"""Tells the storage errors that pass from those that last, and waits for the first kind to pass."""

import ctypes
import errno
import re
import time
from collections.abc import Callable, Iterator
from multiprocessing.sharedctypes import RawArray, RawValue
from typing import NamedTuple, TypeVar

from .errors import causes, error_line
from .log import warn_from_any_rank
from .tokens import without_tokens

T = TypeVar('T')

# NFS gives ESTALE, Lustre ESHUTDOWN, a FUSE mount ENOTCONN, and s3fs EBUSY and EREMOTEIO.
_PASSING_NUMBERS = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY, errno.EREMOTEIO),
    *(errno.ENOTCONN, errno.ESHUTDOWN, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    *(errno.ENETDOWN, errno.ENETUNREACH),
}
# The clients of the object stores have no common base class.
_PASSING_CLASSES = re.compile(r'Timeout|Connection|Disconnected|IncompleteRead|ClientPayload')
# GDAL gives words and no numbers. For S3 it passes on the server's words in place of the status.
_PASSING_WORDS = re.compile(
    r'HTTP (response|error) code[^:]*: (0|408|429|5\d\d)\b|response_code=(0|408|429|5\d\d)\b|'
    r'CURL error|Input/output error|Stale file handle|Temporary failure in name resolution|'
    r'reduce your request rate|encountered an internal error|Service Unavailable'
)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0  # Seconds.
_LONGEST_TRY = 300.0  # A try that takes longer than this counts as a hang.


def is_passing(error: BaseException) -> bool:
    """Whether the same read or write may well succeed later."""
    chain = list(causes(error))
    # The status comes first, since s3fs calls any refusal that it does not know EIO.
    if status := next(filter(None, map(_http_status, chain)), None):
        return status >= 500 or status in (408, 429)
    return any(map(_is_passing_kind, chain))


def _http_status(error: BaseException) -> int | None:
    response = vars(error).get('response')
    if isinstance(response, dict):  # botocore's.
        return response.get('ResponseMetadata', {}).get('HTTPStatusCode')
    names = ('status_code', 'status', 'code')
    values = (vars(owner).get(n) for owner in _with_attributes(error, response) for n in names)
    return next((value for value in values if isinstance(value, int) and 400 <= value < 600), None)


def _with_attributes(*things: object) -> Iterator[object]:
    return (thing for thing in things if hasattr(thing, '__dict__'))


def _is_passing_kind(error: BaseException) -> bool:
    if any(_PASSING_CLASSES.search(kind.__name__) for kind in type(error).__mro__):
        return True
    return isinstance(error, OSError) and (
        error.errno in _PASSING_NUMBERS or bool(_PASSING_WORDS.search(str(error)))
    )


class StorageTimeout(OSError):
    """An error of a kind that passes has outlasted ``resilience.storage_timeout``."""


def is_worth_a_wait(error: BaseException) -> bool:
    return is_passing(error) and not any(isinstance(e, StorageTimeout) for e in causes(error))


class Outage(NamedTuple):
    """A wait that ended well."""

    path: str
    error: str
    began: float  # In Unix time.
    ended: float


class StorageRetry:
    """Tries reads and writes again. A rank shares one with its workers, and so sees them wait."""

    def __init__(self, timeout: float = 0) -> None:
        self.timeout = timeout
        self.outages: list[Outage] = []  # Those of this process that nobody has reported yet.
        self._waits_until, self._reason = RawValue('d'), RawArray(ctypes.c_char, 400)

    @property
    def waiting_for(self) -> str:
        """The error that some process is waiting out, or nothing."""
        is_waiting = time.time() < self._waits_until.value
        return self._reason.value.decode(errors='replace') if is_waiting else ''

    def call(self, action: Callable[[], T], path: str | Callable[[Exception], str]) -> T:
        """``path`` is what the action reads or writes, or finds that from its error."""
        outage, pause = None, _FIRST_PAUSE
        try:
            while True:
                try:
                    result = action()
                except Exception as error:
                    if not (self.timeout and is_worth_a_wait(error)):
                        raise
                    outage = outage or self._begin(path(error) if callable(path) else path, error)
                    self._pause(outage, error, pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
                else:
                    self.outages += [outage._replace(ended=time.time())] if outage else []
                    return result
        finally:
            if outage:
                self._waits_until.value = 0

    def take_outages(self) -> list[Outage]:
        return [self.outages.pop(0) for _ in range(len(self.outages))]

    def _begin(self, path: str, error: Exception) -> Outage:
        outage = Outage(without_tokens(path), ' '.join(error_line(error).split()), time.time(), 0)
        if not self.waiting_for:  # One line is enough for all workers.
            warn_from_any_rank(
                f'{outage.path} is tried again for up to {self.timeout:g} s: {outage.error}'
            )
        return outage

    def _pause(self, outage: Outage, error: Exception, seconds: float) -> None:
        if (left := outage.began + self.timeout - time.time()) <= 0:
            raise StorageTimeout(
                f'{outage.path} has failed for {self.timeout:g} s ({outage.error}). Go on with '
                '--resume once the storage is back. To wait for longer, raise '
                'resilience.storage_timeout.'
            ) from error
        self._reason.value = f'{outage.path}: {outage.error}'.encode(errors='replace')[:399]
        self._waits_until.value = time.time() + seconds + _LONGEST_TRY
        time.sleep(min(seconds, left))
