"""Recovers the entries of a GeoJSON file that GDAL passes over, since their type is not Feature."""

import json
import re

from mmext.geo.io.vsi_files import with_file


def with_every_entry(path: str, found: int) -> bytes | None:
    """The file with each entry as a feature. None if it has no more than the ``found`` ones."""
    text = with_file(path, lambda file: file.read())
    if len(re.findall(rb'"coordinates"\s*:', text)) <= found:  # Far quicker than parsing it.
        return None
    try:
        content = json.loads(text)
        entries = content['features']
    except (ValueError, KeyError, TypeError):  # Such as a lone feature, which GDAL has read.
        return None
    features = [_as_feature(entry) for entry in _flattened(entries)]
    if features == entries:
        return None
    return json.dumps(dict(content, features=features)).encode()


def _flattened(entries: list) -> list[dict]:
    """Joining two files by hand leaves one collection inside the other."""
    parts = (
        _flattened(entry['features']) if isinstance(entry.get('features'), list) else [entry]
        for entry in entries
        if isinstance(entry, dict)
    )
    return [entry for part in parts for entry in part]


def _as_feature(entry: dict) -> dict:
    if 'geometry' not in entry and {'coordinates', 'geometries'} & set(entry):
        return dict(type='Feature', geometry=entry, properties=entry.get('properties'))
    return dict(entry, type='Feature')
