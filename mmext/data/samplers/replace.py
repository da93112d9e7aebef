"""Imported by mmdet's sampler registry, after mmdet's own samplers, to take their names."""

from mmdet.registry import DATA_SAMPLERS

from mmext.registry import REPLACED, load

for _name in REPLACED:
    for _registry in (DATA_SAMPLERS, DATA_SAMPLERS.parent):
        _registry.register_module(_name, force=True, module=load(_name))
