"""Offers names in MMEngine's registries without importing the classes behind them."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from .classes import mix_in

if TYPE_CHECKING:
    from mmengine.registry import Registry


class _TableWithOffers(dict):
    """A registry's table that also answers for the ``offers``, but does not list them.

    A registry's import locations cannot do this job: a scope such as mmseg reads its parent's
    table without importing the parent's locations.
    """

    def __init__(self, registered: dict) -> None:
        super().__init__(registered)
        self.offers: dict[str, Callable[[], Callable]] = {}

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.offers

    def __missing__(self, name: str) -> Callable:
        return self.offers[name]()


class _GivesWay:
    """Before ``Registry``: an offered name is still free for a user's own class."""

    _module_dict: _TableWithOffers

    def _register_module(self, *args: object, **kwargs: object) -> None:
        offers, self._module_dict.offers = self._module_dict.offers, {}
        try:
            super()._register_module(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._module_dict.offers = offers


def offer(registry: 'Registry', name: str, load: Callable[[], Callable]) -> None:
    """If a config asks for ``name`` and nobody has registered that, it gets ``load()``."""
    if not isinstance(registry, _GivesWay):
        mix_in(registry, _GivesWay)._module_dict = _TableWithOffers(registry._module_dict)
    registry._module_dict.offers[name] = load


def import_after_own_modules(registry: 'Registry', module: str) -> None:
    """Import ``module`` once the registry has imported its own, which it does on first use."""
    if registry._imported:
        import_module(module)
    else:
        registry._locations.append(module)
