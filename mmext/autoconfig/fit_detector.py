"""Fits any detector's config to a project's bands, classes and objects."""

import copy

from mmext.core.nested import dicts_in

from .plan import TrainingPlan

_LEAST_ANCHOR_SCALE = 2  # Smaller anchors would leave gaps between them.
_CAN_IGNORE = ('ATSSAssigner', 'MaxIoUAssigner', 'ApproxMaxIoUAssigner')
_IGNORED_COVER = 0.3  # An anchor that lies this much in an ignored box is left out of the loss.


def has_masks(model: dict) -> bool:
    return any(part.get('mask_head') or 'Ins' in str(part.get('type')) for part in dicts_in(model))


def fitted(base: dict, channels: int, classes: int, plan: TrainingPlan) -> dict:
    model = copy.deepcopy(base)
    preprocessor = model.get('data_preprocessor') or {}
    model['data_preprocessor'] = dict(
        type='BandPreprocessor',
        channels=channels,
        bgr_to_rgb=bool(preprocessor.get('bgr_to_rgb')),
        pad_size_divisor=max(32, preprocessor.get('pad_size_divisor', 1)),
        **(dict(pad_mask=True) if has_masks(model) else {}),
    )
    for part in dicts_in({key: model[key] for key in model if key != 'rpn_head'}):
        if 'num_classes' in part:
            part['num_classes'] = classes
    for part in dicts_in(model):
        _shrink_anchors(part.get('anchor_generator') or {}, plan.sizes[0])
        if part.get('type') in _CAN_IGNORE and part.get('ignore_iof_thr', -1) <= 0:
            part['ignore_iof_thr'] = _IGNORED_COVER
    _raise_caps(model, plan)
    for part in dicts_in([model.get('test_cfg'), model.get('train_cfg')]):
        if 0 < part.get('iou_threshold', 0) < plan.nms:
            part['iou_threshold'] = plan.nms
    return model


def _shrink_anchors(anchors: dict, small: float) -> None:
    """An object that is much smaller than every anchor would be assigned to no anchor."""
    if anchors.get('type') != 'AnchorGenerator' or not isinstance(anchors['strides'][0], int):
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
    for part in (*dicts_in(test_cfg), *dicts_in(proposals[1])):
        is_for_proposals = any(part is options for options in proposals)
        wanted = dict(max_per_img=plan.max_per_img * (1 + is_for_proposals), nms_pre=plan.nms_pre)
        part.update({cap: max(part[cap], wanted[cap]) for cap in wanted if part.get(cap, 0) > 0})
    if 'num_queries' in model:  # DETR-like models give at most one detection a query and class.
        model['num_queries'] = max(model['num_queries'], plan.max_per_img)
        test_cfg['max_per_img'] = min(test_cfg['max_per_img'], model['num_queries'])
    if queries := (model.get('rpn_head') or {}).get('num_proposals'):  # So does Sparse R-CNN.
        model['rpn_head']['num_proposals'] = queries = max(queries, plan.max_per_img)
        test_cfg['rcnn']['max_per_img'] = queries
