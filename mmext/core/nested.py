"""Looks into the nested containers that batches and configs are made of."""

from collections.abc import Callable, Iterator

from .protocols import DataBatch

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


def _is_nested(value: object) -> bool:
    """Collating turns each sample's list, such as its views for TTA, into a list of columns."""
    return isinstance(value, _LISTS) and all(isinstance(part, _NESTS) for part in value)


def _is_column(value: object) -> bool:
    return isinstance(value, _LISTS) or bool(getattr(value, 'ndim', 0))


def columns(batch: DataBatch) -> list:
    """The lists and tensors of a batch that have an entry for each image."""
    found: list = []
    map_columns(batch, found.append)
    return found


def map_columns(batch: DataBatch, change: Callable) -> DataBatch:
    """A batch like this one, with ``change(column)`` in the place of each column."""
    if isinstance(batch, dict):
        return {key: map_columns(part, change) for key, part in batch.items()}
    if isinstance(batch, _LISTS) and _is_nested(batch):
        return [map_columns(part, change) for part in batch]
    return change(batch) if _is_column(batch) else batch
