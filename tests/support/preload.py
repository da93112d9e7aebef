"""What every rank of the tests imports."""

import gc
import time
from importlib import import_module
from types import SimpleNamespace

from mmext.registration import EXPORTS

gc.disable()
for name in (
    *(f'mmdet.{part}' for part in ('apis', 'engine', 'evaluation', 'models', 'visualization')),
    *(f'mmext.{module}' for module, _ in EXPORTS.values()),
    *(f'tests.support.{part}' for part in ('detectors', 'faults', 'spots')),
    *('hypothesis', 'mmext.cli', 'pytest', 'torch._dynamo'),
):
    import_module(name)
# What the first Runner of a process would otherwise load.
import_module('mmengine.utils.dl_utils').collect_env()
import_module('matplotlib.figure').Figure().add_subplot()
gc.freeze()  # Or each rank's collector would go through all that, and copy its pages.
gc.enable()

# MMEngine's iteration loop sleeps for 2 s between epochs, which here have a few steps.
import_module('mmengine.runner.loops').time = SimpleNamespace(sleep=lambda _: time.sleep(0.01))
