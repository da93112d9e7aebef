"""The fields of a label file that could hold the class."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress

import pyogrio

from mmext.geo.io.vsi_files import with_file
from mmext.geo.labels.label_file import MAP_FIELDS, class_name
from mmext.geo.labels.vector import for_ogr

MOST_CLASSES = 200
_MOST_FILES, _MOST_ROWS = 50, 100_000
_SHOWN_FIELDS, _SHOWN_VALUES = 6, 4


def field_values(paths: Iterable[str], layer: str | None) -> dict[str, Counter[str]]:
    """From a sample. Labels in a format without fields give none."""
    values = defaultdict[str, Counter[str]](Counter)
    for _, path in zip(range(_MOST_FILES), paths, strict=False):
        with suppress(Exception):  # Whatever is wrong with the file, reading its labels will say.
            for name, column in _columns(path, layer).items():
                values[name].update(map(class_name, column))
    return values


def _columns(path: str, layer: str | None) -> dict[str, list]:
    if path.lower().endswith('parquet'):
        from pyarrow import parquet

        return with_file(path, lambda file: parquet.read_table(file)[:_MOST_ROWS].to_pydict())
    options = dict(layer=layer, read_geometry=False, max_features=_MOST_ROWS)
    meta, _, _, columns = pyogrio.raw.read(for_ogr(path), **options)
    return {name: column.tolist() for name, column in zip(meta['fields'], columns, strict=True)}


def is_a_map(fields: dict[str, Counter[str]]) -> bool:
    """Whether ``mmext predict`` has written it."""
    return set(fields) >= set(MAP_FIELDS)


def candidates(fields: dict[str, Counter[str]]) -> list[str]:
    """Describes each field that has few values, and not one for nearly each label as an id has."""
    lines = []
    for name, counts in sorted(fields.items(), key=lambda item: (item[1][''], len(item[1]))):
        named = [(value, count) for value, count in counts.most_common() if value]
        is_measure = any('.' in value and value.replace('.', '').isdecimal() for value, _ in named)
        if 1 < len(counts) <= min(MOST_CLASSES, counts.total() / 2) and not is_measure:
            shown = [f'{value[:30]} ({count:,})' for value, count in named[:_SHOWN_VALUES]]
            shown += [f'{len(named) - _SHOWN_VALUES} more'] * (len(named) > _SHOWN_VALUES)
            shown += [f'{counts[""]:,} blank'] * bool(counts[''])
            lines.append(f'{name!r} has {", ".join(shown)}')
    return lines[:_SHOWN_FIELDS]
