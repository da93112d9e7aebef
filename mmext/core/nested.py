"""Looks into the nested containers that batches and configs are made of."""

from collections.abc import Iterator

_LISTS, _NESTS = (list, tuple), (list, tuple, dict)


def flatten(value: object) -> list:
    """What lies within dicts, lists and tuples. TTA nests a batch in lists, and MultiBranch in a dict."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, _LISTS):
        return [value]
    items: list = []
    for part in value:
        items += flatten(part) if isinstance(part, _NESTS) else (part,)
    return items


def dicts_in(options: object) -> Iterator[dict]:
    """A config and all the dicts within it, the outer ones first."""
    if isinstance(options, dict):
        yield options
    if isinstance(options, dict | list | tuple):
        for part in options.values() if isinstance(options, dict) else options:
            yield from dicts_in(part)
