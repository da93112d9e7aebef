"""Refuses labels that would take hours or all memory to cut into tiles, before it starts."""

import shapely

from mmext.geo.io.scene import Scene
from mmext.geo.labels.label_source import Objects

from .windows import Tiling

MAX_TILES_AN_OBJECT = 100_000
MAX_VERTICES_TIMES_TILES = 500_000_000  # Clipping goes through all vertices for each tile.
MAX_INSTANCES_A_SCENE = 20_000_000


def check_limits(scene: Scene, objects: Objects, label_file: str, size: int, overlap: int) -> None:
    *_, across, down = Tiling.of(scene.grid, size, overlap).reach(objects.boxes)
    tiles, vertices = across * down, shapely.get_num_coordinates(objects.outlines)
    too_large = (tiles > MAX_TILES_AN_OBJECT) | (tiles * vertices > MAX_VERTICES_TIMES_TILES)
    if too_large.any():
        worst = too_large.argmax()
        raise ValueError(
            f'{label_file} has a label at {objects.boxes[worst].round().tolist()} in the pixels of '
            f'{scene.name} that meets {tiles[worst]:,} tiles and has {vertices[worst]:,} vertices. '
            f'The limits are {MAX_TILES_AN_OBJECT:,} tiles, and {MAX_VERTICES_TIMES_TILES:,} for '
            'tiles times vertices: remove it if it outlines an area and not an object, simplify it, '
            'or check point_size and tile_size'
        )
    if tiles.sum() > MAX_INSTANCES_A_SCENE:
        raise ValueError(
            f'the labels of {label_file} meet the tiles of {scene.name} {tiles.sum():,} times, past '
            f'the limit of {MAX_INSTANCES_A_SCENE:,}: check tile_size={size}, overlap={overlap} and '
            'point_size, or split the scene'
        )
