"""The operators that mmext supplies to an mmcv without compiled ones."""

from importlib.machinery import PathFinder

import mmcv
import pytest
import torch
from mmcv.ops import deform_conv2d

from tests.support.ranks import run_ranks

pytest.importorskip('torchvision')

from mmext.compat import mmcv_ops
from mmext.core.errors import MissingOperator
from tests.support.gpu import IS_SIMULATED
from tests.support.operators import (
    CASES,
    IS_COMPILED,
    arguments,
    forward_and_backward,
    needs_compiled_mmcv,
    supplied,
)
from tests.support.ranks import python

DIFFERENTIABLE = [case for case in CASES if 'nms' not in case]


@needs_compiled_mmcv
@pytest.mark.parametrize('case', CASES)
def test_agrees_with_mmcv(case):
    expected = forward_and_backward(case)
    with supplied():
        torch.testing.assert_close(forward_and_backward(case), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize('case', DIFFERENTIABLE)
def test_the_gradient_is_that_of_the_result(case):
    """This needs no compiled mmcv, and so also runs with the newest torchvision."""
    function, learnt, given = arguments(case, dtype=torch.float64)
    with supplied():
        assert torch.autograd.gradcheck(lambda *x: function(*x, *given), learnt, fast_mode=True)


@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
@pytest.mark.parametrize('case', DIFFERENTIABLE)
def test_half_precision_keeps_its_type(case, dtype):
    with supplied():
        half, full = forward_and_backward(case, dtype=dtype), forward_and_backward(case)
    assert {tensor.dtype for tensor in half} == {dtype}
    torch.testing.assert_close(half[0].float(), full[0], rtol=0.1, atol=0.2)


def with_offsets_of_nan(rank):
    maps, offset = torch.rand(2, 4, 8, 8, requires_grad=True), torch.full((2, 18, 8, 8), torch.nan)
    with supplied():
        result = deform_conv2d(maps, offset, torch.rand(4, 4, 3, 3), 1, 1)
        result.sum().backward()
    return result.abs().max().item()


def test_an_offset_that_is_not_a_number_crashes_no_process():
    assert run_ranks(with_offsets_of_nan, 1) == [0]


@pytest.mark.skipif(IS_SIMULATED, reason='the simulated GPU hides the compiled operators')
def test_a_compiled_mmcv_wins():
    assert bool(PathFinder.find_spec('mmcv._ext', mmcv.__path__)) == IS_COMPILED


@pytest.mark.skipif(IS_COMPILED, reason='needs mmcv-lite')
@pytest.mark.slow
@pytest.mark.stack
def test_a_spawned_worker_has_them_before_it_imports_mmdet():
    code = """
import mmext, multiprocessing
from mmdet.datasets import CocoDataset
(worker := multiprocessing.get_context('spawn').Process(target=print, args=[CocoDataset])).start()
worker.join()
"""
    assert "<class 'mmdet.datasets.coco.CocoDataset'>" in python(code)


def test_it_is_said_once(log):
    mmcv_ops._say_so.cache_clear()
    with supplied():
        for case in ('nms', 'roi_align', 'nms'):
            forward_and_backward(case)
    assert log().count('no compiled operators') == 1


def test_any_other_operator_is_named():
    with supplied():
        with pytest.raises(MissingOperator, match=r'operator nms_match\. '):
            mmcv.ops.nms_match(torch.rand(3, 5), 0.5)
        with pytest.raises(MissingOperator, match="roi_align with pool_mode='max'"):
            mmcv.ops.RoIAlign(2, pool_mode='max')(torch.rand(1, 1, 4, 4), torch.zeros(1, 5))


def test_deterministic_algorithms_stay_on():
    torch.use_deterministic_algorithms(True)
    try:
        with supplied():
            forward_and_backward('deform_conv')
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
