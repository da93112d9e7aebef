"""What every rank of the tests imports."""

import gc
from importlib import import_module

from mmext.registry import EXPORTS

from .runs import skip_mmengines_waits

gc.disable()
for name in (
    *(f'mmdet.{part}' for part in ('apis', 'engine', 'evaluation', 'models', 'visualization')),
    *(f'mmext.{module}' for module, _ in EXPORTS.values()),
    *(f'tests.support.{part}' for part in ('detectors', 'faults', 'spots')),
    *('hypothesis', 'mmext.cli', 'pytest', 'torch._dynamo', 'torch.distributed.run'),
):
    import_module(name)
# What the first Runner of a process would otherwise load.
import_module('mmengine.utils.dl_utils').collect_env()
skip_mmengines_waits()
gc.freeze()  # Or each rank's collector would go through all that, and copy its pages.
gc.enable()
