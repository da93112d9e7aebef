"""Where scenes overlap or meet."""

from collections import defaultdict
from collections.abc import Sequence

import shapely

from mmext.geo.io.grid import Grid
from mmext.geo.io.ground import moved, neighbours, whole

from .seams import GAP


class Borders:
    """Scenes with one grid count as one place, so that many dates of it take no longer each.

    Args:
        mosaics: A number for each scene. Only scenes with the same are near each other.
    """

    def __init__(self, grids: Sequence[Grid], mosaics: Sequence[int] | None = None) -> None:
        numbers: dict[tuple[Grid, int], int] = {}
        keys = zip(grids, mosaics or [0] * len(grids), strict=True)
        self.place_of = [numbers.setdefault(key, len(numbers)) for key in keys]
        self.grids, self.near = [grid for grid, _ in numbers], [list[int]() for _ in numbers]
        self.scenes_in = [list[int]() for _ in numbers]  # By place.
        for scene, place in enumerate(self.place_of):
            self.scenes_in[place].append(scene)
        by_mosaic = defaultdict(list)
        for (_, mosaic), place in numbers.items():
            by_mosaic[mosaic].append(place)
        for places in (places for places in by_mosaic.values() if len(places) > 1):
            for place, near in zip(
                places, neighbours([self.grids[p] for p in places]), strict=True
            ):
                self.near[place] = [places[other] for other in near]
        for place, scenes in enumerate(self.scenes_in):
            if len(scenes) > 1 and not self.grids[place].is_plain:
                self.near[place].append(place)
        self._shared: dict[int, shapely.Geometry] = {}

    def shared(self, place: int) -> shapely.Geometry:
        """In its pixels, the area in which another scene may have an object of this place too."""
        if place in self._shared:
            return self._shared[place]
        own, others = self.grids[place], (self.grids[other] for other in self.near[place])
        grown = ((whole(grid).buffer(GAP, join_style='mitre'), grid) for grid in others)
        area = shapely.union_all([moved(frame, grid, own) for frame, grid in grown])
        shapely.prepare(area)
        self._shared[place] = area
        return area
