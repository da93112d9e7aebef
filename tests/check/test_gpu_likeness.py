"""`mmext check` counts what a GPU would hold, and takes the options that change that."""

import json
import re

import numpy as np
import pytest
import torch
from mmcv.ops import MultiScaleDeformableAttention, RoIAlign
from mmdet.models.losses import FocalLoss
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.runner import Runner

from mmext.check.dry_run import DryRun, count_step
from mmext.check.verdict import check_job
from mmext.check.worst_batch import find_worst_batch
from mmext.cli import main
from mmext.compat.gpu_kernels import imitate_cuda_kernels
from mmext.compat.patches import Patches
from mmext.core.sizes import GIB
from tests.support.coco import stock_job, write_likeness
from tests.support.families import family_job, in_order, pictures


def small_job(family='atss', sides=(256, 320), boxes=1, **overrides):
    loader = in_order(pictures(4, sides, boxes=boxes))
    return Config(family_job(family, 1, train_dataloader=loader) | overrides)


def counted(config, batch):
    rehearsal = DryRun(config)
    return max(rehearsal.measure(batch, training=True).values())


def first_batch(config):
    return next(iter(Runner.build_dataloader(config.train_dataloader, seed=0)))


def test_the_sizes_of_an_untrained_models_proposals_do_not_count():
    init_default_scope('mmdet')
    config = small_job('faster_rcnn')
    rehearsal, batch = DryRun(config), first_batch(config)
    extractor, stages = rehearsal.model.roi_head.bbox_roi_extractor, []
    for extractor.finest_scale in (8, 500):
        peaks = rehearsal.measure(batch, training=False)
        stages.append({stage: peak for stage, peak in peaks.items() if 'roi_layers' in stage})
    assert stages[0] == stages[1] != {}


def with_and_without_kernels(step):
    """For each: the peak, the result and the gradient."""
    outcomes = []
    for imitates in (True, False):
        torch.manual_seed(0)
        with Patches() as patches:
            if imitates:
                imitate_cuda_kernels(patches)
            results = []
            peaks = count_step(torch.nn.Linear(1, 1), [], lambda r=results: r.extend(step()))
        outcomes.append((max(peaks.values()), *results))
    return outcomes


def test_focal_loss_holds_what_its_kernel_does():
    logits, labels = torch.randn(1000, 80, requires_grad=True), torch.randint(81, (1000,))

    def step():
        loss = FocalLoss(loss_weight=2)(logits, labels, avg_factor=7)
        return loss, *torch.autograd.grad(loss, logits)

    (peak, *results), (fallback_peak, *expected) = with_and_without_kernels(step)
    torch.testing.assert_close(results, expected)
    assert peak == pytest.approx(logits.numel() * 4, rel=0.01) and fallback_peak > 8 * peak


def test_deformable_attention_holds_what_its_kernel_does():
    layer = MultiScaleDeformableAttention(64, num_heads=2, num_levels=1, dropout=0)
    query, places = torch.randn(400, 1, 64, requires_grad=True), torch.rand(1, 400, 1, 2)
    levels = dict(spatial_shapes=torch.tensor([[20, 20]]), level_start_index=torch.tensor([0]))

    def step():
        loss = layer(query, reference_points=places, **levels).square().sum()
        return loss, *torch.autograd.grad(loss, query)

    (peak, *results), (fallback_peak, *expected) = with_and_without_kernels(step)
    torch.testing.assert_close(results, expected)
    assert peak < 0.5 * fallback_peak


def test_dropout_keeps_a_byte_for_each_number():
    numbers = torch.ones(1000, requires_grad=True)
    peaks = [peak for peak, _ in with_and_without_kernels(lambda: [torch.nn.Dropout()(numbers)])]
    assert peaks == [5000, 8000]


def test_usual_peak_is_that_of_batches_of_one_orientation():
    config = small_job()
    config.train_dataloader.dataset.datasets[0].update(portrait=[0, 0, 1, 1], sides=(256, 640))
    verdict = check_job(config)
    assert verdict.worst_batches['train']['shape'] == [2, 3, 640, 640]
    resident = verdict.parts['parameters'] + verdict.parts['optimizer']
    expected = resident + counted(config, first_batch(config))
    assert verdict.usual_peak_bytes == pytest.approx(expected, rel=0.03)
    assert verdict.peak_tensor_bytes > 2 * verdict.usual_peak_bytes


@pytest.mark.parametrize(
    'option',
    [
        dict(activation_checkpointing=['backbone.layer2', 'backbone.layer3']),
        dict(efficient_conv_bn_eval=['backbone']),
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_of_the_runner_that_save_memory(option):
    config = small_job()
    config.model.backbone.update(depth=50, norm_eval=True)
    config.model.neck.in_channels = [32, 64, 128, 256]
    plain = check_job(config).peak_tensor_bytes
    config.update(option)
    assert check_job(config).peak_tensor_bytes < 0.9 * plain


@pytest.mark.slow
@pytest.mark.stack
def test_assigner_that_moves_to_the_host():
    def peak(boxes, threshold=-1):
        config = small_job('faster_rcnn', boxes=boxes)
        config.model.train_cfg.rpn.assigner.gpu_assign_thr = threshold
        return check_job(config).peak_tensor_bytes

    assert peak(300, threshold=100) == pytest.approx(peak(100), rel=0.01)
    assert peak(300) > 2 * peak(100)


def test_zero_ema_and_buckets():
    config = small_job(sides=(64, 64), custom_hooks=[dict(type='EMAHook')])
    config.optim_wrapper.optimizer = dict(type='AdamW')
    whole = check_job(config, world_size=4).parts
    assert whole['buckets'] == whole['gradients'] and whole['ema'] > whole['parameters']
    config.optim_wrapper.optimizer = dict(type='ZeroRedundancyOptimizer', optimizer_type='AdamW')
    config.model_wrapper_cfg = dict(gradient_as_bucket_view=True)
    config.custom_hooks[0].device = 'cpu'
    lean = check_job(config, world_size=4).parts
    assert 0.25 <= lean['optimizer'] / whole['optimizer'] < 0.27
    assert (lean['gradients'], lean['buckets'], lean.get('ema')) == (0, whole['buckets'], None)


@pytest.mark.parametrize('side', [512, 256])
def test_advice_for_small_images_is_a_size_that_fits(side):
    config = small_job(sides=(side, side))
    limit = GIB + (check_job(config).needed_bytes - GIB) * 2 // 5  # The context takes the first.
    advice = check_job(config, gpu_memory=limit).advice[0]
    width, height = map(int, re.search(r'at most (\d+) x (\d+)', advice).groups())
    assert check_job(small_job(sides=(height, width)), gpu_memory=limit).fits
    assert not check_job(small_job(sides=(height + 32, width + 32)), gpu_memory=limit).fits


@pytest.mark.slow
def test_model_of_one_input_size_is_not_told_to_shrink_its_images(tmp_path):
    write_likeness(tmp_path, images=2)
    config = stock_job('ssd/ssd300_coco.py', tmp_path)
    config.model.backbone.depth = 11
    config.model.backbone.out_feature_indices = (14, 24)
    (advice, _) = check_job(config, gpu_memory=GIB + 2**29).advice
    assert 'resize' not in advice and 'set train_dataloader.batch_size=' in advice


@pytest.mark.parametrize(
    'name', ['yolox/yolox_nano_8xb8-300e_coco.py', 'rtmdet/rtmdet_s_8xb32-300e_coco.py']
)
@pytest.mark.slow
def test_mosaics_are_rehearsed_with_one_crowd(tmp_path, name):
    """One image has 93 boxes. A few draws may all cut it off, and many may fill a cache with it."""
    write_likeness(tmp_path, images=30)
    config = stock_job(name, tmp_path)
    init_default_scope('mmdet')
    np.random.seed(0)
    worst = find_worst_batch(Runner.build_dataloader(config.train_dataloader, seed=0), 32)
    sample = worst.dummy_batch(worst.load)['data_samples'][0]
    assert len(sample.gt_instances) == worst.boxes and 93 <= worst.boxes < 3 * 93


def test_a_box_of_negative_width_is_pooled_as_on_a_gpu():
    pool, features = RoIAlign(2), torch.arange(64.0).view(1, 1, 8, 8)
    rois = torch.tensor([[0.0, 1, 1, 5, 6], [0, 4, 4, 3.9, 6]])
    with Patches() as patches:
        imitate_cuda_kernels(patches)
        pooled = pool(features, rois)
    assert pooled.shape == (2, 1, 2, 2) and pooled[:1].equal(pool(features, rois[:1]))


@pytest.mark.slow
def test_soft_teacher(tmp_path):
    write_likeness(tmp_path, images=4)
    name = 'soft_teacher/soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco.py'
    config = stock_job(name, tmp_path)
    config.model.detector = small_job('faster_rcnn').model
    same_size = [dict(type='Resize', scale=(224, 160)), dict(type='PackDetInputs')]
    same_size[1]['meta_keys'] = ('img_path', 'ori_shape', 'img_shape', 'homography_matrix')
    labelled, unlabelled = config.train_dataloader.dataset.datasets
    labelled.pipeline[2:] = [labelled.pipeline[-1] | dict(sup=same_size)]
    unlabelled.pipeline[-1].update(unsup_teacher=same_size, unsup_student=same_size)
    config.train_dataloader.update(num_workers=0, persistent_workers=False)
    verdict = check_job(config, gpu_memory=2 * GIB)
    assert verdict.worst_batches['train']['shape'] == [5, 3, 160, 224]
    assert verdict.max_batch_size % 5 == 0
    resident = verdict.parts['parameters'] + verdict.parts['optimizer']
    real = resident + counted(config, first_batch(config))
    assert real <= verdict.peak_tensor_bytes < 1.5 * real  # The real batch is less crowded.


def test_a_crash_is_not_an_answer(tmp_path, capsys):
    config = small_job(sides=(64, 64))
    config.train_dataloader.dataset.datasets[0].pipeline[:2] = [dict(type='Paint')]
    command = ['check', str(tmp_path / 'job.py'), '--gpu-memory', '2MiB', '--json']
    config.dump(tmp_path / 'job.py')
    assert main(command) == 1
    assert json.loads(capsys.readouterr().out)['usual_peak_bytes'] > 2**21
    config.model.neck.out_channels = 7
    config.dump(tmp_path / 'job.py')
    assert main(command) == 2
    output = capsys.readouterr()
    assert output.out == '' and 'Traceback' in output.err and 'RuntimeError' in output.err
