"""Writes values as a config's Python, with a comment beside some."""

from dataclasses import dataclass
from keyword import iskeyword

_WIDTH, _INDENT = 100, 4


@dataclass
class Noted:
    value: object
    comment: str


class Code(str):
    """Source text that is written as it is. As a key of a dict, it unpacks its value."""


def assignment(name: str, value: object) -> str:
    return _entry(f'{name} = ', value, 0, '')


def _entry(lead: str, value: object, indent: int, end: str) -> str:
    comment = value.comment if isinstance(value, Noted) else ''
    value = value.value if isinstance(value, Noted) else value
    margin, line = ' ' * indent, _one_line(value)
    if line is None or indent + len(lead + line + end) > _WIDTH:
        line = _spread(value, indent) or line
    text = f'{margin}{lead}{line}{end}'
    if not comment:
        return text
    fits = len(f'{text}  # {comment}') <= _WIDTH and '\n' not in text
    return f'{text}  # {comment}' if fits else f'{margin}# {comment}\n{text}'


def _is_name(key: object) -> bool:
    return isinstance(key, str) and key.isascii() and key.isidentifier() and not iskeyword(key)


def _members(value: object) -> tuple[str, list[tuple[str, object]], str] | None:
    if isinstance(value, dict):
        parts = [('**' if isinstance(k, Code) else f'{k}=', part) for k, part in value.items()]
        if all(isinstance(key, Code) or _is_name(key) for key in value):
            return 'dict(', parts, ')'
        return '{', [(f'{_one_line(key)}: ', part) for key, part in value.items()], '}'
    if isinstance(value, list | tuple):
        opening, closing = '[]' if isinstance(value, list) else '()'
        return opening, [('', part) for part in value], closing
    return None


def _one_line(value: object) -> str | None:
    """None for a value with a comment in it."""
    if isinstance(value, Noted):
        return None
    if isinstance(value, Code):
        return value
    if not (members := _members(value)):
        # MMEngine would take two braces in a user's name for one of its variables.
        return repr(value).replace('{{', r'\x7b\x7b')
    opening, parts, closing = members
    lines = [None if (line := _one_line(part)) is None else lead + line for lead, part in parts]
    if None in lines:
        return None
    comma = ',' * (opening == '(' and len(lines) == 1)
    return opening + ', '.join(map(str, lines)) + comma + closing


def _spread(value: object, indent: int) -> str | None:
    if not (members := _members(value)):
        return None
    opening, parts, closing = members
    lines = [_entry(lead, part, indent + _INDENT, ',') for lead, part in parts]
    return '\n'.join([opening, *lines, ' ' * indent + closing])
