"""The files that no output may replace."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from mmengine.config import Config

from mmext.compat.datasets import leaf_configs
from mmext.compat.runners import MODES
from mmext.geo.io.find_scenes import SceneSpec, find_scenes
from mmext.geo.io.scene_names import FilePattern, is_url, join
from mmext.geo.io.view import Band, band_file
from mmext.geo.labels.label_paths import expanded, label_patterns


def files_of(
    config: Config | Mapping, others: Iterable[str] = (), aoi: FilePattern | None = None
) -> Iterator[str]:
    """The scenes of the config and the ``others``, their labels, and their aois."""
    scenes, patterns = list(others), {aoi}
    for loader in (config.get(f'{mode}_dataloader') or {} for mode in MODES):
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
