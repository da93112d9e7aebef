"""Puts mmext's names in the registries without importing the classes behind them.

Importing ``mmengine.hooks`` or ``mmdet.datasets`` starts the CUDA driver, so a class is imported
only when a config asks for it. Every use of a registry's private attributes is in this file.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

# Public name -> its module, and its registry unless it is a function or replaces mmdet's.
EXPORTS: dict[str, tuple[str, str | None]] = {
    'AspectRatioBatchSampler': ('sampling.batch_samplers', None),
    'MultiDataAspectRatioBatchSampler': ('sampling.batch_samplers', None),
    'MultiDataSampler': ('sampling.samplers', None),
    'TileSampler': ('sampling.samplers', 'DATA_SAMPLERS'),
    'ResumableIterBasedTrainLoop': ('sampling.loop', 'LOOPS'),
    'CachedRasterDataset': ('raster.dataset', 'DATASETS'),
    'LoadRasterTile': ('raster.transforms', 'TRANSFORMS'),
    'RescaleBands': ('raster.transforms', 'TRANSFORMS'),
    'SceneCocoMetric': ('raster.metric', 'METRICS'),
    'predict_scenes': ('raster.predict', None),
    'GPUMemoryHook': ('monitor.gpu_memory_hook', 'HOOKS'),
    'OOMReportHook': ('monitor.oom_report_hook', 'HOOKS'),
    'PhaseTimerHook': ('monitor.phase_timer_hook', 'HOOKS'),
    'HangWatchdogHook': ('monitor.hang_watchdog_hook', 'HOOKS'),
    'HostMemoryHook': ('monitor.host_memory_hook', 'HOOKS'),
}
REPLACED = ('AspectRatioBatchSampler', 'MultiDataAspectRatioBatchSampler', 'MultiDataSampler')

_INSTALL_COMMANDS = {
    'torch': 'pip install torch',
    'mmengine': 'pip install mmengine',
    **dict.fromkeys(('mmcv', 'mmdet'), 'pip install openmim && mim install mmdet'),
    **dict.fromkeys(
        ('pyogrio', 'pyproj', 'rasterio', 'shapely'),
        'pip install rasterio pyogrio pyproj shapely (the "raster" extra of mmext)',
    ),
}


@contextmanager
def naming_missing_packages(user: str) -> Iterator[None]:
    """Turn the absence of an optional package into one line that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or '').partition('.')[0]
        if package not in _INSTALL_COMMANDS:
            raise
        raise ImportError(f'{user} needs {package}: {_INSTALL_COMMANDS[package]}') from None


def load(name: str) -> Any:
    with naming_missing_packages(name):
        return getattr(import_module(f'mmext.{EXPORTS[name][0]}'), name)


@dataclass(frozen=True)
class _Deferred:
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return load(self.name)(*args, **kwargs)


class _ResolvingTable(dict):
    """A registry's table that hands out the real class for a deferred one.

    A registry's import locations cannot do this job: a scope such as mmseg reads its parent's
    table without importing the parent's locations.
    """

    def __getitem__(self, name: str) -> Any:
        entry = super().__getitem__(name)
        return load(entry.name) if isinstance(entry, _Deferred) else entry


def install() -> None:
    if find_spec('mmengine') is None:
        return
    roots = import_module('mmengine.registry')
    for name, (_, registry_name) in EXPORTS.items():
        if registry_name is not None:
            registry = getattr(roots, registry_name)
            registry._module_dict = _ResolvingTable(registry._module_dict)
            registry.register_module(name, force=True, module=_Deferred(name))

    try:
        from mmdet.registry import DATA_SAMPLERS
    except (ImportError, AssertionError):  # mmdet asserts on mmcv's version. Hooks need neither.
        return
    # mmdet's own registration fails on a name that is taken, so ours must come after it.
    replacement = 'mmext.sampling.replace'
    if DATA_SAMPLERS._imported:
        import_module(replacement)
    else:
        DATA_SAMPLERS._locations.append(replacement)
