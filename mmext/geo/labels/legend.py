"""The classes of label rasters, with the names and colours that the files give them."""

import colorsys
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple
from xml.etree import ElementTree

import pyogrio
import rasterio.shutil
from pyogrio.errors import DataSourceError
from rasterio.io import DatasetReader, MemoryFile

from mmext.geo.io.handles import RasterSource, with_raster
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import FilePattern, is_url

from .class_values import BACKGROUND, MAX_CLASSES, NO_CLASS, as_written, background_of, not_classes
from .label_source import spelling
from .raster_matching import rasters_of
from .raster_survey import RasterSurvey

Colour = tuple[int, int, int]

FOREGROUND = 'foreground'
_MOST_FILES = 20  # Whose names and colours are read.
_NAME_FIELD = re.compile('class|name|cover|label|categ|descr|type', re.IGNORECASE)
_GDAL_USAGES = {'2': 'name', '5': 'value', '6': 'red', '7': 'green', '8': 'blue'}


class Legend(NamedTuple):
    classes: tuple[str, ...]
    values: tuple[int | str, ...]  # A colour is '#rrggbb'.
    palette: list[Colour]
    notes: list[str]
    class_map: dict[int, str | None]  # For values that are no class of their own.


def read_legend(
    patterns: Sequence[FilePattern], scenes: Sequence[Scene], crs: str | None = None
) -> Legend:
    """The classes that occur on the scenes' files. Past a limit, from a sample."""
    rasters = rasters_of(patterns, scenes, crs)
    survey = RasterSurvey.of(scenes, rasters)
    files = list({raster.name: raster for own in rasters for raster in own}.values())
    names: dict = {}
    colours: dict = {}
    for raster in files[:_MOST_FILES]:
        stated = _stated(raster.file.path)
        names, colours = stated[0] | names, stated[1] | colours

    found, notes = set(survey.values), []
    if not survey.is_whole:
        found |= set(map(float, names)) - {raster.nodata for raster in files}
        notes.append('The labels are large, so their values are from a sample.')
    values, class_map = [as_written(value) for value in sorted(found)], dict[int, str | None]()
    has_both = any({1, NO_CLASS} <= set(counts) for counts in survey.counts.values())
    if values == [0, 1, NO_CLASS] and not (names or has_both):
        class_map[NO_CLASS], values = FOREGROUND, values[:-1]
        notes.append(f'Some masks have 1 and others {NO_CLASS}, which are taken for one class.')
    elif values[-1:] == [NO_CLASS] and NO_CLASS not in names and _are_codes(sorted(found)[:-1]):
        class_map[NO_CLASS], values = None, values[:-1]
        notes.append(f'{NO_CLASS} is taken to mark pixels without a label, and is ignored.')
    if len(values) > MAX_CLASSES:
        raise ValueError(not_classes(files[0].name, f'{len(values)} values with the other files'))
    if len(values) < 2:
        raise ValueError(
            f'{files[0].name} has {f"only the value {values[0]}" if values else "only nodata"} on '
            'the scenes, so there is nothing to tell apart: check that it is for these scenes'
        )
    if len(values) == 2 and values[0] == 0 and not names:
        names = {0: BACKGROUND, values[1]: FOREGROUND}
    if not set(values) <= set(names) or names.get(values[1]) == FOREGROUND:
        notes.append('The labels do not name every class: rename them in the config.')
    classes = _names(values, names)
    return Legend(classes, tuple(values), _palette(classes, values, colours), notes, class_map)


def _are_codes(values: list[float]) -> bool:
    """As opposed to levels of grey that were spread out to be seen, such as 0, 127 and 255."""
    return len(values) > 1 and (
        values[-1] <= len(values) or (len(values) > 3 and values[-1] <= 100)
    )


def _names(values: Sequence[int | str], stated: Mapping[int | str, str]) -> tuple[str, ...]:
    names = [stated.get(value) or f'class {value}' for value in values]
    uses = Counter(map(spelling, names))
    pairs = zip(names, values, strict=True)
    return tuple(f'{name} {value}' if uses[spelling(name)] > 1 else name for name, value in pairs)


def _palette(
    classes: Sequence[str], values: Sequence[int | str], stated: Mapping[int | str, Colour]
) -> list[Colour]:
    def colour(value: int | str, otherwise: Colour) -> Colour:
        if isinstance(value, str):
            return int(value[1:3], 16), int(value[3:5], 16), int(value[5:], 16)
        return stated.get(value, otherwise)

    palette = list(map(colour, values, spread := default_palette(classes)))
    # A table of greys only repeats the values, and would show 0, 1 and 2 all as black.
    return spread if all(max(rgb) < 32 for rgb in palette) else palette


def default_palette(classes: Sequence[str | int]) -> list[Colour]:
    """Hues that lie far apart, from yellow on. The background is a light grey."""
    background = background_of(classes)
    hues = [n - (background is not None and n > background) for n in range(len(classes))]
    shades = (colorsys.hsv_to_rgb((0.14 + n * 0.382) % 1, 0.85, 250 - n % 3 * 40) for n in hues)
    palette = [(round(red), round(green), round(blue)) for red, green, blue in shades]
    return [(235, 235, 235) if n == background else rgb for n, rgb in enumerate(palette)]


def _stated(path: str) -> tuple[dict[int, str], dict[int, Colour]]:
    """The names and the colours that a file and its sidecars give to values."""

    def described(raster: DatasetReader) -> ElementTree.Element:
        # rasterio gives neither category names nor attribute tables, but a VRT states both.
        with MemoryFile(ext='.vrt') as file:
            rasterio.shutil.copy(raster, file.name, driver='VRT')
            text = file.read().decode(errors='replace')
        return ElementTree.fromstring(text).findall('VRTRasterBand')[0]

    band = with_raster(RasterSource(path), described)
    names, colours = _of_table(_esri_table(path) or _gdal_table(band))
    names |= {n: e.text for n, e in enumerate(band.iterfind('CategoryNames/Category')) if e.text}
    for item in band.iterfind('Metadata/MDI'):
        if (key := re.fullmatch(r'CLASS_(-?\d+)', item.get('key', ''))) and item.text:
            names.setdefault(int(key[1]), item.text)
    for value, entry in enumerate(band.iterfind('ColorTable/Entry')):
        red, green, blue = (int(entry.attrib[key]) for key in ('c1', 'c2', 'c3'))
        colours[value] = red, green, blue
    return {value: name.strip() for value, name in names.items() if name.strip()}, colours


def _gdal_table(band: ElementTree.Element) -> dict[str, Sequence]:
    table = band.find('GDALRasterAttributeTable')
    if table is None:
        return {}
    rows = [[cell.text or '' for cell in row] for row in table.iterfind('Row')]
    fields = [
        _GDAL_USAGES.get(field.findtext('Usage', ''), field.findtext('Name', '').lower())
        for field in table.iterfind('FieldDefn')
    ]
    first = int(float(table.get('Row0Min', 0)))
    columns = zip(fields, zip(*rows, strict=True), strict=False)
    return {'value': range(first, first + len(rows)), **dict(columns)}


def _esri_table(path: str) -> dict[str, Sequence]:
    with suppress(DataSourceError):
        if not is_url(path):
            meta, _, _, columns = pyogrio.raw.read(f'{path}.vat.dbf', read_geometry=False)
            return {n.lower(): c.tolist() for n, c in zip(meta['fields'], columns, strict=True)}
    return {}


def _of_table(columns: Mapping[str, Sequence]) -> tuple[dict[int, str], dict[int, Colour]]:
    values = [int(float(value)) for value in columns.get('value', ())]
    texts = [field for field, cells in columns.items() if _numbers(cells) is None]
    field = min(texts, key=lambda field: not _NAME_FIELD.search(field), default='')
    names = {v: str(name) for v, name in zip(values, columns.get(field, ()), strict=False) if name}
    red, green, blue = (_numbers(columns.get(name, ())) or [] for name in ('red', 'green', 'blue'))
    scale = 255 if max([*red, *green, *blue], default=0) <= 1 else 1  # ERDAS counts up to 1.
    rows = zip(values, red, green, blue, strict=False)
    return names, {v: (round(r * scale), round(g * scale), round(b * scale)) for v, r, g, b in rows}


def _numbers(cells: Iterable) -> list[float] | None:
    with suppress(ValueError):
        return [float(cell) if cell and cell == cell else 0 for cell in cells]
    return None
