"""Chooses the reader for a label file. A new format is a module beside this, and an entry here."""

import os
from collections.abc import Callable, Sequence

from mmext.core.tokens import without_queries
from mmext.raster.scenes.names import public_name

from .coco import read_coco
from .label_file import LabelFile, LabelOptions, OtherFormat
from .table import read_table
from .vector import read_vector
from .voc import read_voc
from .yolo import read_yolo

# Format -> its reader. Each is tried in turn, and raises OtherFormat for a file that is not its own.
READERS: dict[str, Callable[[str, LabelOptions], LabelFile]] = {
    'CSV': read_table,
    'Pascal VOC': read_voc,
    'YOLO': read_yolo,
    'GeoJSON, GeoPackage, Shapefile': read_vector,
    'COCO JSON': read_coco,
}


def read_labels(
    path: str,
    label_field: str | None,
    need_field: bool,
    crs: str | None,
    layer: str | None,
    scenes: Sequence[str] = (),
    classes: Sequence[str] = (),
    mapped: Sequence[str] = (),
) -> LabelFile:
    options = LabelOptions(label_field, need_field, crs, layer, scenes, classes, mapped)
    problem = ''
    for read in READERS.values():
        try:
            return read(path, options)
        except OtherFormat as error:
            problem = str(error) or problem
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder: name each scene's file, as in '{path}/{{stem}}.txt'")
    raise ValueError(
        f'{public_name(path)} cannot be read as labels ({without_queries(problem)}): if it is '
        f'whole, save it as UTF-8, in one of the formats {", ".join(READERS)}'
    )
