"""Labels as CSV: boxes, points or outlines, in pixels or on a map."""

import re

import numpy as np
import shapely

from mmext.core.options import option
from mmext.geo.io.geometry import LON_LAT, footprint, onto_grid
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import file_name, public_name

from .in_pixels import PixelFile
from .label_file import MAP_FIELDS, PIXELS, LabelFile, LabelOptions, Labels, OtherFormat
from .label_text import Sheet, column_key, read_text, tidy
from .vector import VectorFile, usable_labels

# For each coordinate, the keys that its column may have. The first layout that a file has counts.
_BOX = (('xmin', 'minx'), ('ymin', 'miny'), ('xmax', 'maxx'), ('ymax', 'maxy'))
_DEGREES = (('longitude', 'lon', 'long', 'lng'), ('latitude', 'lat'))
_PROJECTED = (('easting',), ('northing',))
_POINT = (('x',), ('y',))
_LAYOUTS = (_BOX, _DEGREES, _PROJECTED, _POINT)
_IMAGE = ('imagepath', 'imgpath', 'imagename', 'filename', 'image', 'file')
_CLASS = ('label', 'class', 'classname', 'category')
_SHAPE = ('geometry', 'geom', 'thegeom', 'geo', 'footprint', 'outline', 'polygon', 'shape')
_GUARD = re.compile(r"(^|[;\t\r\n])'(?=\s*[=+\-@]|.*\d|(?i:true|false)$)")
_PARSERS = (
    (r'(multi)?(point|polygon|linestring|geometrycollection)[ zm]*(\(|empty)', shapely.from_wkt),
    (r'\{', shapely.from_geojson),
    (r'0[01][0-9a-f]{16}', shapely.from_wkb),
)


def _layout(keys: list[str]) -> tuple[tuple[str, ...], ...]:
    fitting = (layout for layout in _LAYOUTS if all(set(names) & set(keys) for names in layout))
    return next(fitting, ())


def _shape_keys(keys: list[str]) -> list[str]:
    return [key for key in keys if key.startswith('wkt') or key.endswith('wkt') or key in _SHAPE]


def read_table(path: str, options: LabelOptions) -> LabelFile:
    if file_name(path).suffix.lower() not in ('.csv', '.tsv'):
        raise OtherFormat
    sheet = Sheet.read(path, lambda keys: bool(_layout(keys) or _shape_keys(keys)))
    keys = list(map(column_key, sheet.header)) if sheet else []
    layout, outlines = _layout(keys), _outlines(sheet, keys) if sheet else None
    if sheet is None or not (layout or outlines is not None):
        first = read_text(path).lstrip().partition('\n')[0].strip()
        raise ValueError(
            f'{public_name(path)} begins with {first[:80]!r}, and has no header that names its '
            'coordinates: call the columns xmin, ymin, xmax and ymax, or x and y, or longitude and '
            'latitude, or WKT'
        )
    shapes = _plain_shapes(sheet, layout, options)
    if outlines is not None and layout:
        outlines = _matching_outlines(outlines, shapes, trusted=bool(options.crs))
    if outlines is not None:
        shapes = np.where(shapely.is_geometry(outlines), outlines, shapes)
    names, origins = _names(sheet, options), None
    if set(keys) >= set(MAP_FIELDS):
        names, origins = (_unguarded(cells) for cells in (names, sheet.texts(keys.index('scene'))))
    labels, rows, flaws = usable_labels(shapes, names)
    labels.origins = np.array(origins, object)[rows] if origins else None

    crs = options.crs or (LON_LAT if layout is _DEGREES else None)
    if crs is None and layout is _PROJECTED:
        raise ValueError(
            f'{sheet.name} has eastings and northings: state their CRS, as in '
            f"{option('label_crs')}='EPSG:32611'"
        )
    if crs and crs != PIXELS:
        return VectorFile(path, labels, crs, flaws)
    images = _images(sheet) or (origins if origins and all(origins) and 'score' in keys else None)
    if outlines is not None and not (crs or images or layout is _BOX):  # Pixels, or on any map.
        return VectorFile(path, labels, None, flaws)
    kind = PixelFile if crs else _PixelTable
    sizes = dict.fromkeys(images or (), (0.0, 0.0))  # An image whose only row has no box is listed.
    file = kind(path, labels, options.scenes, images and [images[row] for row in rows], sizes)
    file.flaws.update(flaws)
    return file


def _matching_outlines(outlines: np.ndarray, plain: np.ndarray, trusted: bool) -> np.ndarray | None:
    """The outlines of rows that also have a point or box. None if the two seem to differ in CRS."""
    areas = np.where(shapely.area(outlines) > 0, outlines, np.array(None))
    both = shapely.is_geometry(areas) & shapely.is_geometry(plain)
    agree = shapely.intersects(shapely.envelope(areas[both]), plain[both])
    same_crs = trusted or 2 * agree.sum() >= len(agree)
    return areas if same_crs and shapely.is_geometry(areas).any() else None


def _plain_shapes(sheet: Sheet, layout: tuple, options: LabelOptions) -> np.ndarray:
    if not layout:
        return np.full(len(sheet.rows), None)
    values = sheet.numbers([c for names in layout if (c := sheet.find(names)) is not None])
    if layout is _DEGREES:
        _check_degrees(sheet, values)
    if layout is _BOX and not options.crs and 0 < np.nanmax(values, initial=0) <= 1:
        raise ValueError(
            f"{sheet.name} has no coordinate above 1: if they are shares of the image's sides, "
            'multiply them by those'
        )
    shapes = shapely.box(*values.T) if layout is _BOX else shapely.points(values)
    shapes[np.isnan(values).any(axis=1)] = None
    return shapes


def _outlines(sheet: Sheet, keys: list[str]) -> np.ndarray | None:
    """From the first column that has WKT, GeoJSON, or WKB in hexadecimal."""
    for column in (keys.index(key) for key in _shape_keys(keys)):
        cells = [re.sub(r'^SRID=\d+;', '', tidy(cell)) for cell in sheet.texts(column)]
        first = next(filter(None, cells), '')
        parsers = (read for form, read in _PARSERS if re.match(form, first, re.IGNORECASE))
        parse = next(parsers, None)
        if parse is None and not keys[column].startswith('wkt'):
            continue
        given = np.array([cell or None for cell in cells], object)
        with np.errstate(invalid='ignore'):
            shapes = (parse or shapely.from_wkt)(given, on_invalid='ignore')
        for line, cell, shape in zip(sheet.rows, cells, shapes, strict=True):
            if cell and shape is None:
                raise ValueError(
                    f'{sheet.name}, line {line}, {sheet.header[column]}: {cell[:40]!r} is not a '
                    "whole shape: write it as in 'POLYGON ((0 0, 9 0, 9 9, 0 0))'"
                )
        return shapely.force_2d(shapes)
    return None


class _PixelTable(PixelFile):
    remedy = "its coordinates must be the scene's own pixels, "
    remedy += f'unless {option("label_crs")} states their CRS'

    def near(self, scene: Scene, margin: float) -> Labels:
        """Longitudes and latitudes under the headings x and y could pass for pixels."""
        some = self.labels.geometries[:100]
        could_be_degrees = len(some) and (abs(shapely.get_coordinates(some)) <= (180, 90)).all()
        if could_be_degrees and _shows_degrees(scene, some):
            raise ValueError(
                f'{public_name(self.path)} seems to have longitudes and latitudes in {scene.name}, '
                f"and not pixels: if so, set {option('label_crs')}='EPSG:4326'"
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


def _names(sheet: Sheet, options: LabelOptions) -> list[str] | None:
    column = sheet.find([column_key(options.field)] if options.field else _CLASS)
    if column is None and (options.field or options.need_field):
        problem = f'has no column {options.field!r}' if options.field else 'must tell classes apart'
        raise ValueError(
            f'{sheet.name} {problem}: set {option("label_field")} to one of {sheet.header}'
        )
    return None if column is None else sheet.texts(column)


def _unguarded(cells: list[str] | None) -> list[str] | None:
    """Without the apostrophes by which ``predict`` keeps a spreadsheet from computing a text."""
    return cells and [_GUARD.sub(r'\1', cell) for cell in cells]


def _images(sheet: Sheet) -> list[str] | None:
    if (column := sheet.find(_IMAGE)) is None:
        return None
    if '' in (images := sheet.texts(column)):
        raise ValueError(
            f'{sheet.name}, line {list(sheet.rows)[images.index("")]} has no '
            f'{sheet.header[column]}: name the image in every row, and remove notes and totals'
        )
    return images
