"""Keeps the import paths of earlier releases working after their modules have moved."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# A released module -> the module that it is now, or the modules that it was split into.
MOVED: dict[str, str | tuple[str, ...]] = {
    'amp': 'core.amp',
    'checks': 'core.options',
    'devices': 'core.devices',
    'host_memory': 'core.machine',
    'monitor.batch': 'memory.batch',
    'monitor.device': 'memory.device',
    'monitor.even_steps': ('monitor.probes.even_steps', 'upstream.samplers'),
    'monitor.hang': 'monitor.findings.hang',
    'monitor.heartbeat': 'monitor.probes.heartbeat',
    'monitor.journal': 'monitor.records.journal',
    'monitor.memory_findings': 'monitor.findings.device_memory',
    'monitor.model_memory': 'memory.model',
    'monitor.oom_causes': ('memory.oom_causes', 'memory.oom_errors'),
    'monitor.plots': 'monitor.report.plots',
    'monitor.summary': 'monitor.records.summary',
    'monitor.tables': 'core.tables',
    'monitor.time_findings': 'monitor.findings.phase_times',
    'monitor.timeline': ('monitor.probes.timeline', 'monitor.hook'),
    'monitor.trend': 'memory.trend',
    'preflight.check': 'preflight.verdict',
    'ranks': ('core.ranks', 'upstream.store'),
    'raster.average_precision': 'raster.detections.average_precision',
    'raster.cache_config': 'raster.cache.config',
    'raster.cache_file': 'raster.cache.file',
    'raster.decode': 'raster.scenes.decode',
    'raster.detector': 'raster.detections.detector',
    'raster.geometry': 'raster.scenes.geometry',
    'raster.handles': 'raster.scenes.handles',
    'raster.label_files': (
        'raster.labels.label_file',
        'raster.labels.vector',
        'raster.labels.coco',
        'raster.labels.formats',
    ),
    'raster.merge': ('raster.detections.merge', 'raster.detections.boxes'),
    'raster.predict': 'mapping.predict',
    'raster.reader': 'raster.cache.reader',
    'raster.scene': ('raster.scenes.scene', 'raster.scenes.grid'),
    'raster.scene_list': ('raster.scenes.paths', 'raster.scenes.names'),
    'raster.tile_index': ('raster.tiles.windows', 'raster.tiles.instances'),
    'sampling.loop': ('runner.loops', 'sampling.endless_batches'),
    'sampling.run_state': ('sampling.stored_seed', 'sampling.replacement_notice'),
    'sampling.scale_lr': 'upstream.scale_lr',
    'sizes': 'core.sizes',
    'version': 'core.version',
    'wrappers': 'upstream.datasets',
}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, name = fullname.partition('.')
        return ModuleSpec(fullname, self) if package == 'mmext' and name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        home = MOVED[module.__name__.removeprefix('mmext.')]
        if isinstance(home, str):
            # Python hands out whatever sys.modules holds once this method returns.
            sys.modules[module.__name__] = import_module(f'mmext.{home}')
            return
        for part in home:
            names = vars(import_module(f'mmext.{part}'))
            vars(module).update({name: names[name] for name in names if name[0] != '_'})


def serve_old_paths() -> None:
    sys.meta_path.append(_OldPaths())
