import pytest
from mmengine.registry import HOOKS, Registry

import mmext
from tests.support.operators import needs_compiled_mmcv
from tests.support.ranks import python

TRAP_CUDA = """
import torch
def trap(*args, **kwargs):
    raise SystemExit('CUDA was called')
for name in ('is_available', 'device_count', 'init', '_lazy_init', 'current_device'):
    setattr(torch.cuda, name, trap)
"""


def test_import_makes_no_cuda_call_and_still_replaces_mmdets_samplers():
    output = python(
        f"""
import torch
real = dict(vars(torch.cuda))
{TRAP_CUDA}
import mmext
vars(torch.cuda).update(real)
from mmdet.registry import DATA_SAMPLERS
print([DATA_SAMPLERS.get(n) is getattr(mmext, n) for n in mmext.registry.REPLACED])
"""
    )
    assert '[True, True, True]' in output


def test_the_trap_would_notice():
    assert 'CUDA was called' in python(f'{TRAP_CUDA}\nimport mmengine.hooks', status=1)


@needs_compiled_mmcv
def test_samplers_are_replaced_in_a_registry_that_is_already_in_use():
    output = python(
        """
from mmdet.registry import DATA_SAMPLERS
before = DATA_SAMPLERS.get('MultiDataAspectRatioBatchSampler')
import mmext
print(before.__module__, DATA_SAMPLERS.get('MultiDataAspectRatioBatchSampler').__module__)
"""
    )
    assert 'mmdet.datasets.samplers.batch_sampler mmext.data.samplers.batch_samplers' in output


@pytest.mark.parametrize(
    'name', [n for n in mmext.registry.EXPORTS if n[0].isupper() and n != 'TileDataset']
)
def test_mmdets_registries_give_the_classes(name):
    import mmdet.registry

    registry = getattr(mmdet.registry, mmext.registry.EXPORTS[name][1] or 'DATA_SAMPLERS')
    assert registry.get(name) is getattr(mmext, name)


def test_hooks_are_found_from_another_scope():
    other = Registry('hook', parent=HOOKS, scope='another_project', locations=['json'])
    assert other.get('GPUMemoryHook') is mmext.GPUMemoryHook


def test_hooks_need_only_mmengine_and_the_rest_says_what_to_install(tmp_path):
    output = python(
        f"""
import sys
sys.modules.update(dict.fromkeys(['mmdet', 'mmcv', 'rasterio', 'shapely', 'pyogrio', 'pyproj']))
import mmext
from tests.support.runs import build, plain_config
hooks = [dict(type=name) for name in mmext.registry.EXPORTS if name.endswith('Hook')]
build({str(tmp_path)!r}, plain_config(hooks)).train()
mmext.CachedRasterDataset
""",
        status=1,
    )
    assert 'Memory(train)' in output and 'failed and is off' not in output
    assert output.splitlines()[-1].startswith('ImportError: CachedRasterDataset needs mmdet: pip')


def test_a_bare_import_lists_only_classes():
    assert all(isinstance(entry, type) for entry in HOOKS.module_dict.values())
    assert 'GPUMemoryHook' in HOOKS


@pytest.mark.parametrize('comes_first', [pytest.param(True, marks=needs_compiled_mmcv), False])
def test_a_users_own_class_keeps_its_name(comes_first):
    own = """
from mmdet.registry import DATA_SAMPLERS
from mmengine.registry import HOOKS
HOOKS.register_module('GPUMemoryHook', module=dict)
DATA_SAMPLERS.register_module('AspectRatioBatchSampler', force=True, module=list)
"""
    # Before mmdet has registered its own, that would refuse the name.
    start = 'import mmdet.datasets' if comes_first else 'import mmext, mmdet.datasets'
    output = python(
        f"""{start}{own}
import mmext
print(HOOKS.get('GPUMemoryHook'), DATA_SAMPLERS.get('AspectRatioBatchSampler'))
print(DATA_SAMPLERS.get('mmdet.MultiDataSampler') is mmext.MultiDataSampler)
"""
    )
    assert output.endswith("<class 'dict'> <class 'list'>\nTrue\n")
