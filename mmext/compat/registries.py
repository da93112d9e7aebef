"""Puts names in MMEngine's registries without importing the classes behind them."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmengine.registry import Registry


@dataclass(frozen=True)
class _Deferred:
    load: Callable[[], Callable]

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.load()(*args, **kwargs)


class _ResolvingTable(dict):
    """A registry's table that hands out the real class in place of a deferred one.

    A registry's import locations cannot do this job: a scope such as mmseg reads its parent's
    table without importing the parent's locations.
    """

    def __getitem__(self, name: str) -> Callable:
        entry = super().__getitem__(name)
        return entry.load() if isinstance(entry, _Deferred) else entry


def register_deferred(registry: 'Registry', name: str, load: Callable[[], Callable]) -> None:
    """Register the class that ``load()`` returns. It is called when a config asks for ``name``."""
    registry._module_dict = _ResolvingTable(registry._module_dict)
    registry.register_module(name, force=True, module=_Deferred(load))


def import_after_own_modules(registry: 'Registry', module: str) -> None:
    """Import ``module`` once the registry has imported its own, which it does on first use."""
    if registry._imported:
        import_module(module)
    else:
        registry._locations.append(module)
