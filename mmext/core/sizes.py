"""Byte counts as users write and read them."""

import re

KIB, MIB, GIB = 2**10, 2**20, 2**30

_UNITS = {'': 1, 'b': 1}
for _power, _letter in enumerate('kmgt', 1):
    _UNITS |= {_letter: 1024**_power, f'{_letter}ib': 1024**_power, f'{_letter}b': 1000**_power}


def parse_size(size: object, name: str, percent_of: int | None = None) -> int:
    """Bytes from a number, a text such as '4GiB' or, given ``percent_of``, one such as '25%'."""
    match = re.fullmatch(r'(\d+\.?\d*(?:e\+?\d+)?|\.\d+) *([a-z]*|%)', str(size).strip().lower())
    if match:
        number, unit = float(match[1]), match[2]
        # A bare fraction is a share or a size that lost its unit, never a count of bytes.
        if unit in _UNITS and (unit or number.is_integer()):
            return int(number * _UNITS[unit])
        if unit == '%' and percent_of is not None and number <= 100:
            return int(percent_of * number / 100)
    share = '' if percent_of is None else ", or a share of memory such as '25%'"
    raise ValueError(f"{name}={size!r} is not a size: give bytes, or a text such as '4GiB'{share}")


def format_size(size: float) -> str:
    for unit, name in ((GIB, 'GiB'), (MIB, 'MiB'), (KIB, 'KiB')):
        if abs(size) >= unit:
            return f'{size / unit:.1f} {name}'
    return f'{size:.0f} B'
