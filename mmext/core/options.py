"""Checks of config values, with errors that name the value."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real

_flags: dict[str, str] = {}


def option(name: str) -> str:
    """For a message: how the user gives a dataset's option, which a command may have a flag for."""
    return _flags.get(name, name)


@contextmanager
def options_as_flags(flags: Mapping[str, str]) -> Iterator[None]:
    _flags.update(flags)
    try:
        yield
    finally:
        _flags.clear()


def whole_number(value: object, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f'{name}={value!r} must be a whole number, {least} or more')
    return int(value)


def positive_number(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 1e300:
        raise ValueError(f'{name}={value!r} must be a number above 0')
    return float(value)


def share(value: object, name: str) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f'{name}={value!r} must be from 0 to 1')
    return float(value)


def true_or_false(value: object, name: str) -> bool:
    if value not in (True, False):
        raise ValueError(f'{name}={value!r} must be True or False')
    return bool(value)
