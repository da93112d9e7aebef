"""Chooses the reader for a label file. A new format is a module beside this, and an entry here."""

import os
import re
from collections.abc import Callable

from mmext.core.tokens import without_queries
from mmext.geo.io.scene_names import public_name
from mmext.geo.io.vsi_files import with_file

from .coco_json import read_coco
from .csv_labels import read_table
from .cvat import read_cvat
from .dota import read_dota
from .geoparquet import read_geoparquet
from .label_file import LabelFile, LabelOptions, OtherFormat
from .label_studio import read_label_studio
from .labelme import read_labelme
from .vector import read_vector
from .voc import read_voc
from .yolo import read_yolo

# The readers are tried in turn. Each raises OtherFormat for a file in another format.
READERS: dict[str, Callable[[str, LabelOptions], LabelFile]] = {
    'CSV': read_table,
    'Pascal VOC': read_voc,
    'CVAT XML': read_cvat,
    'DOTA': read_dota,
    'YOLO': read_yolo,
    'GeoParquet': read_geoparquet,
    'GeoJSON, GeoPackage, Shapefile': read_vector,
    'COCO JSON': read_coco,
    'LabelMe': read_labelme,
    'Label Studio': read_label_studio,
}
_REPAIR = 'repair it, or export it again'
# For a file that no reader accepts: a pattern for its first bytes, its format, and the remedy.
_SIGNATURES = [
    (rb'"shape_attributes"|"_via_', "the VGG Image Annotator's JSON", 'export it as COCO JSON'),
    (rb'"geometryType"|"classTitle"', "Supervisely's JSON", 'export it as COCO JSON'),
    (rb'"data_row"|"External ID"', "Labelbox's JSON", 'convert it to COCO JSON'),
    (rb'"image".*"coordinates"\s*:\s*\{', "Create ML's JSON", 'export it as COCO JSON'),
    (rb'^\s*\[.*"image_id"', "COCO's results, which name no image", 'give COCO annotations'),
    (rb'"FeatureCollection"|"features"', 'GeoJSON', _REPAIR),
    (rb'"imagePath"|"shapes"', 'LabelMe JSON', _REPAIR),
    (rb'"original_width"', "Label Studio's JSON", _REPAIR),
    (rb'"annotations"|"images"|"categories"', 'COCO JSON', _REPAIR),
    (rb'<HRSC_Image|<possibleresult', "HRSC's or FAIR1M's XML", 'convert it to DOTA'),
    (rb'^[A-Za-z]\w*( +[-.\d]+){14}', "KITTI's text", 'convert it to COCO JSON'),
    (rb'^PK\x03\x04.*(xl/|\[Content_Types)|^\xd0\xcf\x11\xe0', 'a workbook', 'save it as CSV'),
    (rb'^PK\x03\x04', 'a zip archive', 'unpack it, and name the labels in it'),
    (
        rb'^(II[*+]\0|MM\0[*+]|\x89PNG|\xff\xd8)',
        'an image',
        'trace its objects with gdal_polygonize',
    ),
    (rb'^[^\n{<]*xmin[^\n]*ymin', 'CSV', 'give its name the ending .csv'),
]


def read_labels(path: str, options: LabelOptions) -> LabelFile:
    problem = ''
    for read in READERS.values():
        try:
            return read(path, options)
        except OtherFormat as error:
            problem = str(error) or problem
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder: name each scene's file, as in '{path}/{{stem}}.txt'")
    start = with_file(path, lambda file: file.read(1 << 16))
    fitting = (
        f'It looks like {kind}: {remedy}'
        for pattern, kind, remedy in _SIGNATURES
        if re.search(pattern, start, re.DOTALL)
    )
    other = f'If it is whole, convert it to one of the formats {", ".join(READERS)}'
    raise ValueError(
        f'{public_name(path)} cannot be read as labels ({without_queries(problem)}). '
        f'{next(fitting, other)}'
    )
