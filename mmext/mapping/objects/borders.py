"""Where scenes overlap or meet."""

from collections import Counter
from collections.abc import Sequence

import shapely

from mmext.raster.scenes.grid import Grid
from mmext.raster.scenes.ground import moved, neighbours, whole

from .seams import GAP


class Borders:
    """Scenes with one grid count as one place, so that many dates of it take no longer each."""

    def __init__(self, grids: Sequence[Grid]) -> None:
        numbers: dict[Grid, int] = {}
        self.place_of = [numbers.setdefault(grid, len(numbers)) for grid in grids]
        self.grids, self.near = list(numbers), neighbours(list(numbers))
        for place, count in Counter(self.place_of).items():
            grid = self.grids[place]
            if count > 1 and (grid.crs or not grid.transform.is_identity):
                self.near[place].append(place)

    def shared(self, place: int) -> shapely.Geometry:
        """In its pixels, the area in which another scene may have an object of this place too."""
        own, others = self.grids[place], (self.grids[other] for other in self.near[place])
        grown = ((whole(grid).buffer(GAP, join_style='mitre'), grid) for grid in others)
        area = shapely.union_all([moved(frame, grid, own) for frame, grid in grown])
        shapely.prepare(area)
        return area
