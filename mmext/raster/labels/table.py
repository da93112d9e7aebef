"""Labels as CSV: boxes or points, in pixels or on a map."""

from collections import Counter

import numpy as np
import shapely

from mmext.raster.scenes.geometry import LON_LAT, footprint, onto_grid
from mmext.raster.scenes.names import file_name, public_name
from mmext.raster.scenes.scene import Scene

from .in_pixels import PixelFile
from .label_file import LabelFile, LabelOptions, Labels, OtherFormat, class_name
from .sheet import Sheet, column_key
from .text import read_text
from .vector import VectorFile

# For each coordinate, the keys that its column may have. The first layout that a file has counts.
_BOX = (('xmin', 'minx'), ('ymin', 'miny'), ('xmax', 'maxx'), ('ymax', 'maxy'))
_DEGREES = (('longitude', 'lon', 'long', 'lng'), ('latitude', 'lat'))
_PROJECTED = (('easting',), ('northing',))
_POINT = (('x',), ('y',))
_LAYOUTS = (_BOX, _DEGREES, _PROJECTED, _POINT)
_IMAGE = ('imagepath', 'imgpath', 'imagename', 'filename', 'image', 'file')
_CLASS = ('label', 'class', 'classname', 'category')


def _layout(keys: list[str]) -> tuple[tuple[str, ...], ...]:
    fitting = (one for one in _LAYOUTS if all(set(names) & set(keys) for names in one))
    return next(fitting, ())


def _has_shapes(keys: list[str]) -> bool:
    """In a column of WKT, which OGR reads."""
    return any(key.startswith('wkt') for key in keys)


def read_table(path: str, options: LabelOptions) -> LabelFile:
    if file_name(path).suffix.lower() not in ('.csv', '.tsv'):
        raise OtherFormat
    sheet = Sheet.read(path, lambda keys: _has_shapes(keys) or bool(_layout(keys)))
    if sheet is None:
        first = read_text(path).lstrip().partition('\n')[0].strip()
        raise ValueError(
            f'{public_name(path)} begins with {first[:80]!r}, and has no header that names its '
            'coordinates: call the columns xmin, ymin, xmax and ymax, or x and y, or longitude and '
            'latitude'
        )
    if _has_shapes(keys := list(map(column_key, sheet.header))):
        raise OtherFormat
    layout = _layout(keys)
    values = sheet.numbers([c for names in layout if (c := sheet.find(names)) is not None])
    geometries = shapely.box(*values.T) if layout is _BOX else shapely.points(values)
    geometries[np.isnan(values).any(axis=1)] = None
    labels = Labels(geometries, _names(sheet, options), np.zeros(len(values), bool))

    if layout is _DEGREES:
        _check_degrees(sheet, values)
    if layout in (_DEGREES, _PROJECTED) or options.crs:
        crs = options.crs or (LON_LAT if layout is _DEGREES else None)
        if crs is None:
            raise ValueError(
                f'{sheet.name} has eastings and northings: state their CRS, as in '
                "label_crs='EPSG:32611'"
            )
        usable = shapely.is_valid(geometries)
        flaws = Counter(unusable=int((~usable).sum()))
        return VectorFile(path, labels.take(np.flatnonzero(usable)), crs, flaws)
    if layout is _BOX and 0 < np.nanmax(values, initial=0) <= 1:
        raise ValueError(
            f"{sheet.name} has no coordinate above 1: if they are shares of the image's sides, "
            'multiply them by those'
        )
    return _PixelTable(path, labels, options.scenes, _images(sheet))


class _PixelTable(PixelFile):
    remedy = "its coordinates must be the scene's own pixels, unless label_crs states their CRS"

    def near(self, scene: Scene, margin: float) -> Labels:
        """Longitudes and latitudes under the headings x and y could pass for pixels."""
        some = self.labels.geometries[:100]
        could_be_degrees = len(some) and (abs(shapely.get_coordinates(some)) <= (180, 90)).all()
        if could_be_degrees and _shows_degrees(scene, some):
            raise ValueError(
                f'{public_name(self.path)} seems to have longitudes and latitudes in {scene.name}, '
                "and not pixels: if so, set label_crs='EPSG:4326'"
            )
        return super().near(scene, margin)


def _shows_degrees(scene: Scene, geometries: np.ndarray) -> bool:
    coordinates = shapely.get_coordinates(geometries)
    if scene.grid.crs is None or (coordinates == coordinates.round()).all():
        return False
    try:
        points = onto_grid(shapely.points(coordinates), LON_LAT, scene.grid)
    except ValueError:  # The scene's CRS is a local one.
        return False
    return bool(shapely.intersects(footprint(scene.grid)[0], points).any())


def _check_degrees(sheet: Sheet, values: np.ndarray) -> None:
    if (beyond := (abs(values) > (360, 90)).any(axis=1)).any():
        lon, lat = values[beyond.argmax()]
        raise ValueError(
            f'{sheet.name}, line {list(sheet.rows)[beyond.argmax()]}: longitude {lon:g}, latitude '
            f'{lat:g} is nowhere on Earth: give degrees, and check that the two are not swapped'
        )


def _names(sheet: Sheet, options: LabelOptions) -> np.ndarray | None:
    column = sheet.find([column_key(options.field)] if options.field else _CLASS)
    if column is None and (options.field or options.need_field):
        problem = f'has no column {options.field!r}' if options.field else 'must tell classes apart'
        raise ValueError(f'{sheet.name} {problem}: set label_field to one of {sheet.header}')
    return None if column is None else np.array(list(map(class_name, sheet.texts(column))), object)


def _images(sheet: Sheet) -> list[str] | None:
    if (column := sheet.find(_IMAGE)) is None:
        return None
    if '' in (images := sheet.texts(column)):
        raise ValueError(
            f'{sheet.name}, line {list(sheet.rows)[images.index("")]} has no '
            f'{sheet.header[column]}: name the image in every row, and remove notes and totals'
        )
    return images
