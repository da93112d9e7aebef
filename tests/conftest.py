import gc
import os
import re
from pathlib import Path

import pytest

# Two test processes and their ranks share few cores.
os.environ.setdefault('OMP_NUM_THREADS', '1')
os.environ.setdefault('MKL_NUM_THREADS', '1')
# MMEngine chooses its device as it is imported, so `make gpu-check` is a run of its own.
if 'MMEXT_TEST_GPU' not in os.environ:
    os.environ['CUDA_VISIBLE_DEVICES'] = ''
    collect_ignore = ['gpu']
os.environ['MMEXT_SECRET'] = 'of the tests'  # Or predict would keep one in the home folder.


def pytest_configure():
    import mmext  # noqa: F401  (Before any test imports mmdet, which may need mmext's operators.)


def pytest_addoption(parser):
    parser.addoption('--stack-only', action='store_true', help='run only what depends on the stack')


def pytest_collection_modifyitems(config, items):
    if config.option.stack_only:
        seen, kept, dropped = set(), [], []
        for item in items:
            test, marker = item.nodeid.partition('[')[0], item.get_closest_marker('stack')
            # The cases of a test that trains differ in mmext's own logic, and not in what they ask
            # of torch and MMEngine. Those of a test that reads files ask other things of GDAL.
            trains = item.path.parent.name in ('check', 'cli', 'engine', 'monitor', 'samplers')
            is_repeat = trains and test in seen and not (marker and marker.kwargs.get('every_case'))
            is_wanted = not is_repeat and (marker or not item.get_closest_marker('slow'))
            (kept if is_wanted else dropped).append(item)
            seen.add(test)
        config.hook.pytest_deselected(items=dropped)
        items[:] = kept


def pytest_collection_finish():
    from tests.support.runs import skip_mmengines_waits

    skip_mmengines_waits()
    gc.freeze()  # Each retry collects garbage, and would go through all of torch and mmdet to do so.


@pytest.fixture(autouse=True)
def _no_default_scope():
    """A Runner's scope outlives it, and would decide which names the next test can find."""
    from mmengine.registry import DefaultScope

    DefaultScope._instance_dict.clear()


@pytest.fixture(autouse=True)
def _no_earlier_runs():
    """These are named by a config's file and a second, which two tests' runs can share."""
    from mmengine.logging import MessageHub, MMLogger

    for instances in (MMLogger._instance_dict, MessageHub._instance_dict):
        for name in [name for name in instances if re.search(r'_\d{8}_\d{6}$', name)]:
            del instances[name]


@pytest.fixture
def real_data():
    if 'MMEXT_TEST_DATA' not in os.environ:
        pytest.skip('MMEXT_TEST_DATA is not set')
    return Path(os.environ['MMEXT_TEST_DATA']).absolute()


@pytest.fixture
def log(request):
    """Returns what has been logged since the test began."""
    import logging

    from mmengine.logging import MMLogger

    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = MMLogger.get_instance(request.node.nodeid)
    logger.handlers.append(handler)
    return lambda: '\n'.join(lines)


@pytest.fixture
def fresh_cache():
    """Makes the test a job of its own, whatever earlier tests' datasets are still alive."""
    from mmext.geo.cache import blocks, cache_file

    blocks.attached.clear()
    cache_file._TOKEN = os.urandom(12).hex()


@pytest.fixture
def compiling():
    """torch 2.1's compiler turns off the hooks of every optimizer, for the rest of the process."""
    import torch

    kinds = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]
    before = [(kind, kind.step, hasattr(kind.step, 'hooked')) for kind in kinds]
    yield
    for kind, step, was_hooked in before:
        kind.step = step
        if not was_hooked:
            vars(step).pop('hooked', None)
