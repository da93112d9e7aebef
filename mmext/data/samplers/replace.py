"""Registers mmext's samplers under mmdet's names. mmdet's registry imports it after its own."""

from functools import partial

from mmdet.registry import DATA_SAMPLERS

from mmext.compat.registries import offer
from mmext.registry import REPLACED, load

for _name in REPLACED:
    for _registry in (DATA_SAMPLERS, DATA_SAMPLERS.parent):  # mmdet puts some in the parent.
        # A user's own class of that name stays.
        if getattr(_registry.module_dict.get(_name), '__module__', '').startswith('mmdet.'):
            del _registry.module_dict[_name]
        offer(_registry, _name, partial(load, _name))
