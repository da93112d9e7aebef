"""The files that no output may replace."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from mmext.compat.datasets import leaf_configs
from mmext.compat.runners import MODES
from mmext.geo.io.find_scenes import SceneSpec, find_scenes
from mmext.geo.io.scene_names import is_url, join
from mmext.geo.io.view import Band, band_file
from mmext.geo.labels.label_paths import expanded, label_patterns

from .request import PredictRequest
from .survey import aoi_of
from .tasks import PlannedScene
from .tile_source import TileSource


def input_files(
    request: PredictRequest,
    tiles: TileSource,
    paths: Sequence[str],
    planned: Sequence[PlannedScene],
) -> Iterator[str]:
    """The scenes of the request and of the config, their labels, and their aois."""
    scenes, patterns = list(paths), {aoi_of(request, tiles)}
    yield from (path for scene, *_ in planned if scene.parts for path in scene.parts.paths)
    for loader in (request.config.get(f'{mode}_dataloader') or {} for mode in MODES):
        for options in leaf_configs(loader.get('dataset', {})):
            root, bands = os.fspath(options.get('data_root') or ''), options.get('bands') or ()
            for key in ('ann_file', 'aoi'):
                patterns.update(label_patterns(root, options.get(key)))
            prefix = (options.get('data_prefix') or {}).get('img', '')
            scenes += (own := _local_rasters(options.get('scenes'), root, prefix, bands))
            for path in own:
                with suppress(FileNotFoundError):
                    yield from (band_file(path, band) for band in bands)
    yield from scenes
    for name in {pattern.for_scene(path) for pattern in patterns if pattern for path in scenes}:
        yield from expanded(name)
        stem, suffix = os.path.splitext(name)
        yield from (stem + suffix.lower(), stem + suffix.upper())
        if glob.escape(name) != name or os.path.isdir(name):  # Each search lists a whole folder.
            yield from _local_rasters(name)


def _local_rasters(
    spec: SceneSpec | None, root: str = '', prefix: str = '', bands: Sequence[Band] = ()
) -> list[str]:
    """The config's data need not be on this machine, and no server is asked for it."""
    entries, found = [spec] if isinstance(spec, str | os.PathLike) else spec or (), []
    for entry in (entry for entry in entries if not is_url(join(root, os.fspath(entry)))):
        with suppress(OSError, ValueError):
            found += find_scenes(entry, root, prefix, bands)
    return found
