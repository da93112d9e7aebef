"""COCO's results, in the pixels of the scenes' files."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from mmext.core.log import get_logger
from mmext.geo.io.geometry import between_grids
from mmext.geo.io.grid import Grid
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import public_name
from mmext.geo.io.vsi_files import exists
from mmext.geo.labels.coco_json import coco_content
from mmext.geo.labels.label_file import OtherFormat, class_name
from mmext.geo.labels.matching import match_images
from mmext.geo.stitching.features import Features
from mmext.geo.targets.rle import rle_of_polygons

from .table import Table, write_list

_MOST_RLE_PIXELS = 2**32 - 1


class CocoIds(NamedTuple):
    images: dict[str, object]  # By the scene's path.
    categories: Sequence[object]

    @classmethod
    def find(
        cls, scenes: Sequence[Scene], classes: Sequence[str], ann_file: str | None
    ) -> 'CocoIds':
        """The ids in ``ann_file`` if it is COCO JSON of these scenes, or else numbers from 1."""
        paths = [scene.path for scene in scenes]
        try:
            content = coco_content(ann_file) if ann_file and exists(ann_file) else {}
        except OtherFormat:
            content = {}
        images = content.get('images', [])
        matches = match_images(ann_file or '', [image['file_name'] for image in images], paths)
        if not matches:
            get_logger().info(
                'Images and categories are numbered from 1. For the ids of a COCO file, give that '
                'as test_dataloader.dataset.ann_file.'
            )
            return cls({path: n for n, path in enumerate(paths, 1)}, range(1, len(classes) + 1))
        ids = {class_name(entry['name']): entry['id'] for entry in content.get('categories', [])}
        lacking = [public_name(path) for path in paths if path not in matches]
        if lacking := lacking + [f'the class {name!r}' for name in classes if name not in ids]:
            raise ValueError(
                f'{public_name(str(ann_file))} has ids for some of the scenes, but none for '
                f'{lacking[0]}: add it, or give --cfg-options test_dataloader.dataset.ann_file=None'
            )
        return cls({path: images[matches[path]]['id'] for path in paths}, [ids[n] for n in classes])


def write_coco(path: Path, table: Table, ids: CocoIds) -> None:
    results = (row for batch in table.counted() for row in _results(batch, table.classes, ids))
    with path.open('w', encoding='utf-8') as file:
        write_list(file, map(json.dumps, results))


def _results(batch: Features, classes: Sequence[str], ids: CocoIds) -> Iterator[dict]:
    scene = batch.files[0]  # These results keep files apart.
    shapes = between_grids(batch.shapes, scene.grid, scene.native)
    boxes = shapely.bounds(shapes)
    boxes[:, 2:] -= boxes[:, :2]
    for shape, box, label, score in zip(shapes, boxes, batch.labels, batch.scores, strict=True):
        result = dict(
            image_id=ids.images[scene.path],
            category_id=ids.categories[label],
            bbox=box.round(2).tolist(),
            score=round(float(score), 4),
            file_name=scene.name,
            category=classes[label],
        )
        if batch.are_outlines:
            result['segmentation'] = _segmentation(shape, scene.native)
        yield result


def _segmentation(shape: shapely.Geometry, grid: Grid) -> dict | list:
    """COCO's polygons have no holes, so a path there and back joins each hole to its shell."""
    polygons = []
    for polygon in shapely.get_parts(shape):
        rings = list(map(shapely.get_coordinates, shapely.get_rings(polygon)))
        path = [part for ring in rings for part in (ring, rings[0][:1])]
        polygons.append(np.vstack(path).ravel().tolist())
    if grid.width * grid.height > _MOST_RLE_PIXELS:
        return polygons
    return rle_of_polygons(polygons, grid.height, grid.width)
