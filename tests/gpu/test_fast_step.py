"""``fast_step`` on a GPU: the same results, from fewer launches and waits."""

import pytest
import torch
from mmdet.models import DetDataPreprocessor
from mmengine.dataset import pseudo_collate

from mmext.fast_step.transfer import adopt_preprocessor
from tests.support.gpu import IS_SIMULATED
from tests.support.heads import HEADS, assert_same_losses
from tests.support.same_weights import SPED_UP, assert_same_weights
from tests.support.stock_steps import Launches, Packed, count_step, step_job


@pytest.mark.gpu("`fast_step` gives mmdet's losses and gradients, also in mixed precision")
@pytest.mark.parametrize('dtype', [torch.float32, torch.float16], ids=['fp32', 'fp16'])
@pytest.mark.parametrize('name', HEADS)
def test_losses(name, dtype):
    if IS_SIMULATED and (name, dtype) == ('DETR', torch.float16):
        pytest.skip('needs a real GPU for DETR in fp16')  # The CPU has no such softmax.
    # A real GPU adds up a row of a matrix in another order than the row alone.
    close = {} if IS_SIMULATED else dict(rtol=1e-3, atol=1e-6)
    assert_same_losses(name, range(12), 'cuda', dtype, **close)


@pytest.mark.gpu("`fast_step` ends with the stock Runner's weights, bit for bit", only='simulated')
@pytest.mark.parametrize('name', ['RTMDet', 'YOLOX', 'DINO'])
def test_weights(tmp_path, name):
    amp = dict(type='AmpOptimWrapper', loss_scale=8.0) if name == 'YOLOX' else {}
    assert_same_weights(tmp_path, name, SPED_UP[name], **amp)


@pytest.mark.gpu('A batch reaches the GPU whole, in a few copies')
@pytest.mark.parametrize('side', [32, 256])
def test_transfer(side):
    def preprocessed(is_packed):
        preprocessor = DetDataPreprocessor([1, 2, 3], [4, 5, 6], 48, bgr_to_rgb=True).cuda()
        assert not is_packed or adopt_preprocessor(preprocessor)
        batch = pseudo_collate([Packed(16, side, [3, 0, 7])[index] for index in range(16)])
        for sample in batch['data_samples']:
            sample.on_the_host = [torch.zeros(2**15)]
        with Launches() as launches:
            batch = preprocessor(batch, True)
        truths = [sample.gt_instances for sample in batch['data_samples']]
        return launches.counts.total(), batch['inputs'], [(t.bboxes, t.labels) for t in truths]

    (launches, *found), (stock_launches, *wanted) = preprocessed(True), preprocessed(False)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_stride=True)
    assert launches <= 15 + 16 * (side == 256) < stock_launches / 3


@pytest.mark.gpu('`fast_step` saves most of the launches and of the waits', only='simulated')
@pytest.mark.parametrize(('name', 'launches', 'waits'), [('RTMDet', 3, 10), ('YOLOX', 2, 5)])
def test_counts(tmp_path, name, launches, waits):
    stock = count_step(tmp_path / 'stock', config := step_job(name, 64, 2))
    fast = count_step(tmp_path / 'fast', config | dict(runner_type='ResilientRunner'))
    assert fast[0].total() * launches <= stock[0].total() and fast[1] * waits <= stock[1]
