"""Chooses the format and the CRS of the output, and makes it appear whole or not at all."""

import errno
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from mmext.core.atomic_write import NO_ROOM, put_in_place
from mmext.core.errors import naming_missing_packages
from mmext.core.log import get_logger
from mmext.geo.io.geometry import LON_LAT, is_on_earth
from mmext.geo.io.grid import transformer
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import FilePattern
from mmext.geo.io.surface import pieces_of
from mmext.geo.stitching.features import Features

from .coco_results import CocoIds, write_coco
from .gdal_formats import (
    SHAPEFILE_TEXT_BYTES,
    other_layers,
    write_flatgeobuf,
    write_geopackage,
    write_shapefile,
)
from .table import HasMultiPolygon, Schema, Table, write_csv, write_geojson

Writer = Callable[[Path, Table], None]
_WRITERS: dict[str, Writer] = dict(
    gpkg=write_geopackage,
    geojson=write_geojson,
    fgb=write_flatgeobuf,
    shp=write_shapefile,
    csv=write_csv,
)
_BY_SUFFIX = {f'.{name}': name for name in (*_WRITERS, 'parquet')}
_BY_SUFFIX |= {'.geoparquet': 'parquet', '.json': 'geojson'}
_AS_WRITTEN = 'user.mmext.written'
_HAVE_A_CRS = ('gpkg', 'fgb', 'shp', 'parquet')
# Beside a .shp. A GIS adds the last four, which would not fit a new map.
_SIDECARS = ('.shx', '.dbf', '.prj', '.cpg', '.qix', '.sbn', '.sbx', '.qpj')


class Output:
    """A file of features. ``other_suffixes`` are those that the caller writes by itself."""

    def __init__(
        self,
        path: Path,
        format: str | None,
        points: bool,
        schema: Schema,
        other_suffixes: Sequence[str] = (),
    ) -> None:
        self._path, self._points, self._schema = path, points, schema
        self._format = format or _BY_SUFFIX.get(path.suffix.lower(), '')
        if not self._format:
            suffixes = [*other_suffixes, *_BY_SUFFIX]
            raise ValueError(f'{path} must end in one of {suffixes}, or have a --format')
        if self._format not in (formats := [*_WRITERS, 'parquet', 'coco']):
            raise ValueError(f'the format {format!r} must be one of {formats}')
        if path.is_dir():
            raise IsADirectoryError(f'{path} is a folder: name a file to write')
        if self._format == 'shp' and path.suffix != '.shp':
            raise ValueError(f'{path} must end in .shp, in small letters, to be a Shapefile')
        self.is_by_scene = self._format == 'coco'  # Each image is scored by itself.
        if self.is_by_scene and points:
            raise ValueError("COCO's results are boxes: leave out --points")
        if not format and path.suffix == '.json' and 'coco' in path.stem.lower():
            get_logger().warning(f'{path} will be GeoJSON: see --format coco')
        self._writer = _WRITERS.get(self._format, write_geopackage)
        if self._format == 'parquet':
            with naming_missing_packages('GeoParquet'):
                from .parquet import write_parquet
            self._writer = write_parquet

    def _keeps_crs(self, scenes: Sequence[Scene]) -> bool:
        """A format that states its CRS keeps that of the scenes, if they have only one."""
        first, *others = dict.fromkeys(scene.grid.crs for scene in scenes)
        is_one = all(_is_same(first, other) for other in others)
        is_off_earth = self._format == 'csv' and not is_on_earth(first)
        return self.is_by_scene or (is_one and (self._format in _HAVE_A_CRS or is_off_earth))

    def misfits(self, scenes: Sequence[Scene]) -> dict[Scene, ValueError]:
        """The scenes whose features cannot be written to this file, each with its error."""
        misfits = {}
        for scene in () if self._keeps_crs(scenes) else scenes:
            if not is_on_earth(scene.grid.crs):
                local = 'a CRS that is not tied to the Earth, such as a LOCAL_CS'
                misfits[scene] = ValueError(
                    f'{scene.name} has {"no CRS" if scene.grid.crs is None else local}, so its '
                    'features have no longitude and latitude: write such scenes to a .gpkg of '
                    'their own'
                )
        return misfits if self.is_by_scene else misfits | unplaced(scenes)

    def expect(
        self, scenes: Sequence[Scene], classes: Sequence[str], labels: FilePattern | None
    ) -> None:
        self._classes, self._to_degrees = classes, not self._keeps_crs(scenes)
        self._crs = LON_LAT if self._to_degrees else scenes[0].grid.crs
        if self._format == 'gpkg' and (others := other_layers(self._path, self._schema.layer)):
            raise ValueError(
                f'{self._path} has the layers {others}, which would be lost: write the map '
                'to a file of its own'
            )
        if self._format == 'shp':
            self._check_shapefile(scenes, classes)
        if self.is_by_scene:
            ann_file = labels.for_scene(scenes[0].path) if labels else None
            self._writer = partial(write_coco, ids=CocoIds.find(scenes, classes, ann_file))

    def _check_shapefile(self, scenes: Sequence[Scene], classes: Sequence[str]) -> None:
        names = [*classes, *(file.name for scene in scenes for file in pieces_of(scene).scenes)]
        if long := [name for name in names if len(name.encode()) > SHAPEFILE_TEXT_BYTES]:
            raise ValueError(
                f'{long[0]} is longer than the {SHAPEFILE_TEXT_BYTES} bytes that a Shapefile keeps '
                'of a text: write a .gpkg'
            )
        has_own = self._path.exists() or self._path.with_suffix('.shx').exists()
        if not has_own and (
            taken := [*filter(Path.exists, map(self._path.with_suffix, _SIDECARS))]
        ):
            raise ValueError(
                f'{self._path} would replace {taken[0]}, which belongs to another file: choose '
                'another name'
            )

    def write(self, features: Callable[[], Iterator[Features]], scratch: Path) -> tuple[Path, int]:
        """Returns a draft in ``scratch``, a folder on the output's disk, and its features' number."""

        def write_as(kind: str) -> tuple[Path, int]:
            shapes = kind, self._format in _HAVE_A_CRS
            table = Table(
                features, self._schema, self._classes, self._crs, self._to_degrees, *shapes
            )
            self._writer(path := scratch / f'{kind}.{self._format}', table)
            return path, table.count

        # A file states its type before its features, which are still being found. So it may have
        # to begin again. Most mask models give an outline in several parts early on.
        with suppress(HasMultiPolygon):
            return write_as('Point' if self._points else 'Polygon')
        for begun in scratch.glob('Polygon.*'):
            begun.unlink()
        return write_as('MultiPolygon')

    def put_in_place(self, draft: Path) -> None:
        if self._format == 'shp':
            # Its files cannot all change at once. Without the .shp, no GIS opens a mix of two maps.
            self._path.unlink(missing_ok=True)
            for suffix in _SIDECARS:
                if draft.with_suffix(suffix).exists():
                    put_in_place(draft.with_suffix(suffix), self._path.with_suffix(suffix))
                else:
                    self._path.with_suffix(suffix).unlink(missing_ok=True)
        put_in_place(draft, self._path)
        # SQLite would apply the journal of the older file, which a GIS may have left, to this one.
        for ending in ('-wal', '-shm', '-journal') if self._format == 'gpkg' else ():
            Path(f'{self._path}{ending}').unlink(missing_ok=True)


def unplaced(scenes: Sequence[Scene]) -> dict[Scene, ValueError]:
    """The scenes whose georeference fits no grid, each with its error."""
    return {s: ValueError(f'{s.name} {s.unplaced}') for s in scenes if s.unplaced}


def check_writable(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise OSError(error.errno, f'{path} cannot be written: {error.strerror}') from None


def spare(outputs: Iterable[Path], inputs: Iterable[str]) -> None:
    def identity(path: Path | str) -> tuple[int, int]:
        return (stat := os.stat(path)).st_dev, stat.st_ino

    older = {identity(path): path for path in outputs if path.exists()}
    for other in filter(os.path.exists, inputs) if older else ():
        if path := older.get(identity(other)):
            raise ValueError(
                f'{path} is a scene or a label file of the config, which would be lost: write '
                'the output to another file'
            )


def _version(path: Path) -> bytes:
    """A GIS may keep an edit in the file beside it."""
    parts = (path, Path(f'{path}-wal'), *[path.with_suffix('.dbf')] * (path.suffix == '.shp'))
    stats = (part.stat() for part in parts if part.exists())
    return repr([(stat.st_size, stat.st_mtime_ns) for stat in stats if stat.st_size]).encode()


def mark_unedited(outputs: Iterable[Path]) -> None:
    for path in outputs:
        with suppress(OSError):  # Some file systems have no extended attributes.
            os.setxattr(path, _AS_WRITTEN, _version(path))


def spare_edited(outputs: Iterable[Path], spares_unmarked: bool, is_resumed: bool) -> None:
    """Refuses to replace a map that has changed since ``predict`` wrote it."""
    for path in filter(Path.exists, outputs):
        try:
            is_unedited = os.getxattr(path, _AS_WRITTEN) == _version(path)
        except OSError as error:
            is_unedited = not spares_unmarked or (is_resumed and error.errno == errno.ENOTSUP)
        if not is_unedited:
            raise FileExistsError(
                f'{path} may have labels or corrections, which would be lost: write the map to '
                'another file, or remove that one'
            )


@contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        number = error.errno if isinstance(error, OSError) else errno.ENOSPC
        if number not in NO_ROOM:
            raise
        raise OSError(
            number,
            f'{path} could not be written: {error.args[-1]}. An older file of that name is as it '
            'was. Make room, and go on with --resume.',
        ) from error


def _is_same(first: str | None, second: str | None) -> bool:
    """Two programs may word one CRS in two ways."""
    return is_on_earth(first) and is_on_earth(second) and not transformer(first, second)
