"""Writes detections as a GeoPackage or GeoJSON, whole or not at all."""

import io
import os
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyogrio
import shapely

from mmext.core.whole_files import whole_or_absent
from mmext.raster.scenes.geometry import LON_LAT, to_lon_lat
from mmext.raster.scenes.ground import is_on_earth
from mmext.raster.scenes.scene import Scene

_DRIVERS = {'.gpkg': 'GPKG', '.geojson': 'GeoJSON', '.json': 'GeoJSON'}
_OPTIONS = dict(GeoJSON=dict(RFC7946='YES', COORDINATE_PRECISION=8))


class Output:
    """Finds what is wrong with ``path`` now, and not after hours of predicting."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in _DRIVERS:
            raise ValueError(f'{path} must end in one of {list(_DRIVERS)}')
        if path.is_dir():
            raise IsADirectoryError(f'{path} is a folder: name a file to write')
        self._path, self._driver = path, _DRIVERS[path.suffix.lower()]
        self._shapes: list[shapely.Geometry] = []
        self._fields: dict[str, list] = {'class': [], 'score': [], 'scene': []}

    def spare(self, inputs: Iterable[str]) -> None:
        if self._path.exists() and any(
            os.path.exists(path) and self._path.samefile(path) for path in inputs
        ):
            raise ValueError(
                f'{self._path} is a scene or a label file of the config, which the detections '
                'would replace: write them to another file'
            )

    def expect(self, scenes: list[Scene]) -> None:
        """A GeoPackage keeps the scenes' CRS, if they have only one."""
        systems = {scene.grid.crs for scene in scenes}
        self._keeps_crs = self._driver == 'GPKG' and len(systems) == 1
        self._crs = systems.pop() if self._keeps_crs else LON_LAT
        for scene in () if self._keeps_crs else scenes:
            if problem := _why_not_on_earth(scene):
                raise ValueError(
                    f'{scene.name} has {problem}, so its detections have no longitude and '
                    'latitude: write such scenes to a .gpkg of their own'
                )
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            raise OSError(
                error.errno, f'{self._path} cannot be written: {error.strerror}'
            ) from None

    def add(self, scene: Scene, shapes: np.ndarray, names: list[str], scores: np.ndarray) -> None:
        """``shapes`` are in the scene's CRS."""
        self._shapes += list(shapes if self._keeps_crs else to_lon_lat(shapes, scene.grid.crs))
        self._fields['class'] += names
        self._fields['score'] += scores.round(4).tolist()
        self._fields['scene'] += [scene.name] * len(shapes)

    def write(self) -> int:
        """Returns the number of detections."""
        # GDAL does not report every write that fails, so it writes to memory and Python to the disk.
        content = io.BytesIO()
        multi = any(isinstance(shape, shapely.MultiPolygon) for shape in self._shapes)
        with warnings.catch_warnings():
            warnings.filterwarnings('ignore', "'crs' was not provided")
            pyogrio.raw.write(
                content,
                shapely.to_wkb(np.array(self._shapes, object)),
                [np.array(v, float if k == 'score' else object) for k, v in self._fields.items()],
                list(self._fields),
                layer='detections',
                driver=self._driver,
                geometry_type='MultiPolygon' if multi else 'Polygon',
                promote_to_multi=multi,
                crs=self._crs,
                layer_options=_OPTIONS.get(self._driver, {}),
            )
        remedy = 'An older file of that name is as it was. Make room, or write to another disk.'
        with whole_or_absent(self._path, remedy) as partial:
            partial.write_bytes(content.getbuffer())
        # SQLite would apply the journal of the older file, which a GIS may have left, to this one.
        for ending in ('-wal', '-shm', '-journal') if self._driver == 'GPKG' else ():
            Path(f'{self._path}{ending}').unlink(missing_ok=True)
        return len(self._shapes)


def _why_not_on_earth(scene: Scene) -> str | None:
    if scene.grid.crs is None:
        return 'no CRS'
    if not is_on_earth(scene.grid.crs):
        return 'a CRS that is not tied to the Earth, such as a LOCAL_CS'
    return None
