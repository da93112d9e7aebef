"""Fits any detector's config to a project's bands, classes and objects."""

import copy

from mmext.core.nested import dicts_in

from .base_model import Base
from .plan import TrainingPlan

_LEAST_ANCHOR_SCALE = 2  # Smaller anchors would leave gaps between them.
_PLAIN_ANCHORS = ('AnchorGenerator', 'mmdet.AnchorGenerator', 'FakeRotatedAnchorGenerator')
_LARGE = 150  # Pixels. Three stages of a ResNet-18 see little more than that.
_TRAINING_CROWD = 60  # The objects in a tile for which the bases' proposals suffice.
_CAN_IGNORE = ('ATSSAssigner', 'MaxIoUAssigner', 'ApproxMaxIoUAssigner')
_IGNORED_COVER = 0.3  # An anchor that lies this much in an ignored box is left out of the loss.


def fitted(base: Base, channels: int, classes: int, plan: TrainingPlan) -> dict:
    model, task = copy.deepcopy(base.model), base.task
    preprocessor = model.get('data_preprocessor') or {}
    model['data_preprocessor'] = dict(
        type='BandPreprocessor',
        channels=channels,
        bgr_to_rgb=bool(preprocessor.get('bgr_to_rgb')),
        pad_size_divisor=max(32, preprocessor.get('pad_size_divisor', 1)),
        **(dict(pad_mask=True) if task == 'outlines' else {}),
        **(dict(boxtype2tensor=False) if task == 'rotated' else {}),
    )
    for part in dicts_in({key: model[key] for key in model if key != 'rpn_head'}):
        if 'num_classes' in part:
            part['num_classes'] = classes
    if plan.by_regions and not base.earlier and plan.sizes[1] > _LARGE:
        _coarsen(model)
    for part in dicts_in(model):
        if not base.earlier:  # Its weights are for its anchors.
            _shrink_anchors(part.get('anchor_generator') or {}, plan.sizes[0])
        if (
            task != 'rotated'
            and part.get('type') in _CAN_IGNORE
            and part.get('ignore_iof_thr', -1) <= 0
        ):
            part['ignore_iof_thr'] = _IGNORED_COVER
    _raise_caps(model, plan)
    for part in dicts_in([model.get('test_cfg'), model.get('train_cfg')]):
        least = plan.rotated_nms if part.get('type') in ('nms_rotated', 'nms_quadri') else plan.nms
        if 0 < part.get('iou_threshold', 0) < least:
            part['iou_threshold'] = least
    return model


def _coarsen(model: dict) -> None:
    """Gives one of mmext's R-CNNs the last stage of its backbone, in the place of the first."""
    model['backbone'].update(
        num_stages=4, strides=(1, 2, 2, 2), dilations=(1,) * 4, out_indices=(1, 2, 3)
    )
    model['neck']['in_channels'] = [128, 256, 512]
    for part in dicts_in([model['rpn_head'], model['roi_head']]):
        for key in {'strides', 'featmap_strides'} & set(part):
            part[key] = [2 * stride for stride in part[key]]
        if 'featmap_strides' in part:
            part['finest_scale'] = 2 * part.get('finest_scale', 56)


def _shrink_anchors(anchors: dict, small: float) -> None:
    """An object that is much smaller than every anchor would be assigned to no anchor."""
    if anchors.get('type') not in _PLAIN_ANCHORS or not isinstance(anchors['strides'][0], int):
        return
    base_size = anchors.get('base_sizes', anchors['strides'])[0]
    scale = max(_LEAST_ANCHOR_SCALE, round(small / base_size))
    if anchors.get('octave_base_scale', 0) > scale:
        anchors['octave_base_scale'] = scale
    elif (least := min(anchors.get('scales') or [0])) > scale:
        anchors['scales'] = [old * scale / least for old in anchors['scales']]


def _raise_caps(model: dict, plan: TrainingPlan) -> None:
    test_cfg = model.get('test_cfg') or {}
    proposals = [test_cfg.get('rpn'), (model.get('train_cfg') or {}).get('rpn_proposal')]
    # Training tiles for a sample of regions are far smaller, and a CPU's NMS is quadratic.
    is_ample = plan.by_regions and plan.division.per_tile.max() <= _TRAINING_CROWD
    for part in (*dicts_in(test_cfg), *dicts_in(None if is_ample else proposals[1])):
        is_for_proposals = any(part is options for options in proposals)
        wanted = dict(max_per_img=plan.max_per_img * (1 + is_for_proposals), nms_pre=plan.nms_pre)
        part.update({cap: max(part[cap], wanted[cap]) for cap in wanted if part.get(cap, 0) > 0})
    if 'num_queries' in model:  # DETR-like models give at most one detection a query and class.
        model['num_queries'] = max(model['num_queries'], plan.max_per_img)
        test_cfg['max_per_img'] = min(test_cfg['max_per_img'], model['num_queries'])
    if queries := (model.get('rpn_head') or {}).get('num_proposals'):  # So does Sparse R-CNN.
        model['rpn_head']['num_proposals'] = queries = max(queries, plan.max_per_img)
        test_cfg['rcnn']['max_per_img'] = queries
