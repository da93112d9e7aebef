"""The targets of RTMDet and YOLOX, whose assigners give each box its k cheapest priors.

The costs come from the same operators as mmdet's, on tensors of the same shapes. That rules out a
whole batch at once: a CPU rounds the last few numbers of a tensor in another way than the others.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from mmdet.models.dense_heads import RTMDetHead, YOLOXHead
from mmdet.models.task_modules import (
    BaseAssigner,
    DynamicSoftLabelAssigner,
    PseudoSampler,
    SimOTAAssigner,
    anchor_inside_flags,
)
from mmdet.models.task_modules.assigners import dynamic_soft_label_assigner, sim_ota_assigner
from mmdet.models.task_modules.assigners.iou2d_calculator import BboxOverlaps2D
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional

from mmext.compat.classes import has_replaced_method, is_exactly
from mmext.compat.patches import Patches

from .transfer import to_device

_LEAST_UNION = 1e-6
Costs = Callable[[], tuple[Tensor, Tensor]]  # Gives an image's costs and IoUs, as priors x boxes.


def match(images: Sequence[Costs], most: int) -> np.ndarray:
    """The priors that are assigned, in order, above the box of each. Both count through all images.

    A box's k is the sum of its ``most`` highest IoUs. A prior that several boxes take goes to its
    cheapest box of all. The host waits for the device once, and again for each image with a tie.
    """
    shapes, rankings = zip(*(_ranking(*costs(), most) for costs in images), strict=True)
    read = torch.cat([torch.cat(parts, dim=1) for parts in zip(*rankings, strict=True)])
    ks, *ranked = np.split(read.detach().cpu().numpy(), [1, most + 2, 2 * most + 3])
    ks = np.nan_to_num(ks[0], posinf=0).clip(min=1).astype(int)
    values, (rows, rivals) = ranked[0], np.array(ranked[1:], np.int64)
    sizes, counts = np.transpose(shapes)
    image_of, boxes = np.arange(len(images)).repeat(counts), np.arange(len(ks))
    first_rows, first_boxes = np.cumsum(sizes) - sizes, np.cumsum(counts) - counts

    # Which of two equal costs topk prefers depends on k, so a tie at the cut is asked about again.
    is_clear = values[(ks - 1).clip(max=most), boxes] < values[ks.clip(max=most), boxes]
    is_taken = (np.arange(most + 1)[:, None] < ks) & is_clear
    taken = [np.stack([rows[is_taken], rivals[is_taken], is_taken.nonzero()[1]])]
    for image in np.unique(image_of[~is_clear]):
        cost, tied = images[image]()[0], boxes[~is_clear & (image_of == image)]
        again = torch.cat(
            [cost[:, box - first_boxes[image]].topk(ks[box], largest=False).indices for box in tied]
        )
        again = torch.stack([again, cost.min(dim=1).indices[again]]).cpu().numpy()
        taken.append(np.vstack([again, tied.repeat(ks[tied])]))

    rows, rivals, takers = np.hstack(taken)
    rows, rivals = rows + first_rows[image_of[takers]], rivals + first_boxes[image_of[takers]]
    rows, first, claims = np.unique(rows, return_index=True, return_counts=True)
    return np.stack([rows, np.where(claims > 1, rivals[first], takers[first])])


def _ranking(cost: Tensor, ious: Tensor, most: int) -> tuple[torch.Size, list[Tensor]]:
    """For each box: its k, and its cheapest priors' costs, numbers, and cheapest boxes."""
    values, rows = cost.topk(min(most + 1, len(cost)), dim=0, largest=False)
    if lacking := most + 1 - len(rows):
        values = functional.pad(values, (0, 0, 0, lacking), value=torch.finfo(values.dtype).max)
        rows = functional.pad(rows, (0, 0, 0, lacking))
    ks = ious.topk(min(most, len(ious)), dim=0).values.sum(0)
    # All four travel in one tensor, whose type must hold a prior's number.
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    return cost.shape, [ks[None], values, rows, cost.min(dim=1).indices[rows]]


def _areas(boxes: Tensor) -> Tensor:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _ious(found: Tensor, boxes: Tensor, areas: Tensor) -> Tensor:
    """``areas`` is the sum of both's. mmdet's function waits for a constant to reach the device."""
    sides = found[..., 2:].minimum(boxes[:, 2:]) - found[..., :2].maximum(boxes[:, :2])
    shared = torch.mul(*sides.clamp(min=0).unbind(-1))
    return shared / (areas - shared).clamp(min=_LEAST_UNION)


class DynamicK(BaseAssigner):
    """For either assigner under another head, such as RTMDet-Ins's or a user's."""

    def dynamic_k_matching(
        self, cost: Tensor, pairwise_ious: Tensor, num_gt: int, valid_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        most = self.candidate_topk if isinstance(self, SimOTAAssigner) else self.topk
        rows, columns = to_device(match([lambda: (cost, pairwise_ious)], most), cost.device)
        assigned = valid_mask.nonzero()[rows, 0]
        valid_mask.zero_().index_fill_(0, assigned, True)  # The caller reads its result from this.
        return pairwise_ious[rows, columns], columns


def _is_stock(head: RTMDetHead | YOLOXHead, assigner: type, truths: Sequence[InstanceData]) -> bool:
    """Asked in each step, since a hook may replace a method or put in another assigner."""
    return (
        not has_replaced_method(head)
        and is_exactly(head.assigner, assigner)
        and is_exactly(head.sampler, PseudoSampler)
        and is_exactly(overlaps := head.assigner.iou_calculator, BboxOverlaps2D)
        and overlaps.dtype is None
        and all(torch.is_tensor(truth.bboxes) and 'masks' not in truth for truth in truths)
    )


def _lie_within(points: Tensor, low: Tensor, high: Tensor) -> Tensor:
    within = points[..., 0] > low[..., 0]  # In place from here on, since it can be large.
    within &= points[..., 1] > low[..., 1]
    within &= points[..., 0] < high[..., 0]
    within &= points[..., 1] < high[..., 1]
    return within


class RTMDetTargets(RTMDetHead):
    _is_in_loss = False  # Any other caller of get_targets, such as a distiller, gets mmdet's.

    def loss_by_feat(self, *args: object, **kwargs: object) -> dict:
        with Patches() as patches:
            patches.set(self, '_is_in_loss', True)
            return super().loss_by_feat(*args, **kwargs)

    def get_anchors(
        self,
        featmap_sizes: list[tuple],
        batch_img_metas: list[dict],
        device: torch.device | str = 'cuda',
    ) -> tuple[list, list]:
        """Once for each size of image."""
        shapes = [tuple(meta['pad_shape']) for meta in batch_img_metas]
        distinct = dict(zip(shapes, batch_img_metas, strict=True))
        anchors, flags = super().get_anchors(featmap_sizes, list(distinct.values()), device)
        by_shape = dict(zip(distinct, flags, strict=True))
        return [anchors[0]] * len(shapes), [by_shape[shape] for shape in shapes]

    def get_targets(self, *args: object, **kwargs: object) -> tuple:
        if self._is_in_loss and _is_stock(self, DynamicSoftLabelAssigner, args[4]):  # type: ignore[arg-type]
            return self._batch_targets(*args)  # type: ignore[arg-type]
        return super().get_targets(*args, **kwargs)

    def _batch_targets(
        self,
        cls_scores: Tensor,
        bbox_preds: Tensor,
        anchor_list: list[list[Tensor]],
        valid_flag_list: list[list[Tensor]],
        truths: list[InstanceData],
        batch_img_metas: list[dict],
    ) -> tuple:
        """It lists no results of the sampler, which this head's loss does not read."""
        priors, border = torch.cat(anchor_list[0]), self.train_cfg['allowed_border']
        flags = torch.cat([level for image in valid_flag_list for level in image])
        inside = torch.stack(
            [
                anchor_inside_flags(priors, own, meta['img_shape'][:2], border)
                for own, meta in zip(flags.view(len(truths), -1), batch_img_metas, strict=True)
            ]
        )
        boxes, classes = (torch.cat([t[name] for t in truths]) for name in ('bboxes', 'labels'))
        scores, found = cls_scores.detach().flatten(0, 1), bbox_preds.detach().flatten(0, 1)
        counts = list(map(len, truths))
        places, owners = self._assign(scores, found, priors, inside, boxes, classes.long(), counts)

        labels = torch.full_like(flags, self.num_classes, dtype=torch.long)
        labels[places] = classes[owners].long()
        weights = inside.flatten().float()
        if self.train_cfg['pos_weight'] > 0:
            weights.index_fill_(0, places, self.train_cfg['pos_weight'])
        targets, ious = priors.new_zeros(len(flags), 4), torch.zeros_like(weights)
        targets[places] = matched = boxes[owners]
        ious[places] = _ious(own := found[places], matched, _areas(own) + _areas(matched)).float()
        sizes = list(map(len, anchor_list[0]))
        whole = (each.unflatten(0, inside.shape) for each in (labels, weights, targets, ious))
        anchors = priors.expand(len(truths), -1, -1)
        return *(list(each.split(sizes, dim=1)) for each in (anchors, *whole)), []

    def _assign(
        self,
        scores: Tensor,
        found: Tensor,
        priors: Tensor,
        inside: Tensor,
        boxes: Tensor,
        classes: Tensor,
        counts: list[int],
    ) -> Tensor:
        """The batch's positive priors, and each one's box. Both are numbered through all images."""
        nothing, starts = classes.new_empty(2, 0), np.cumsum([0, *counts])
        if not len(boxes):
            return nothing
        # An image with fewer boxes than the fullest has its last one again, or one without an area.
        slots = np.minimum(starts[:-1, None] + np.arange(max(counts)), starts[1:, None] - 1)
        slots[np.equal(counts, 0)] = -1
        padded = functional.pad(boxes, (0, 0, 0, 1))[to_device(slots, boxes.device)]
        in_a_box = _lie_within(priors[:, None, :2], *padded[:, None].chunk(2, dim=-1)).any(-1)
        candidates = (in_a_box & inside).flatten().nonzero()[:, 0]
        if not len(places := candidates.cpu().numpy()):
            return nothing
        sizes = np.bincount(places // len(priors), minlength=len(counts)).tolist()

        found, is_class = found[candidates], functional.one_hot(classes, scores.shape[1]).float()
        of_priors = candidates, found, _areas(found), priors[candidates % len(priors)]
        of_boxes = boxes, _areas(boxes), (boxes[:, :2] + boxes[:, 2:]) / 2.0, is_class
        parts = [each[:, None].split(sizes) for each in of_priors]
        parts += [each.split(counts) for each in of_boxes]
        images = [
            partial(self._costs, scores, *own) for own in zip(*parts, strict=True) if len(own[0])
        ]
        rows, owners = match(images, self.assigner.topk)
        in_play = np.flatnonzero(np.repeat(sizes, counts))  # The boxes of those images.
        return to_device(np.stack([places[rows], in_play[owners]]), boxes.device)

    def _costs(
        self,
        scores: Tensor,
        candidates: Tensor,
        found: Tensor,
        found_areas: Tensor,
        priors: Tensor,
        boxes: Tensor,
        areas: Tensor,
        centres: Tensor,
        is_class: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Of one image, but for ``scores``. What goes by candidate has a second axis of length 1."""
        assigner, ious = self.assigner, _ious(found, boxes, found_areas + areas)
        logits, wanted = scores[candidates].repeat(1, len(boxes), 1), is_class * ious[..., None]
        cost = functional.binary_cross_entropy_with_logits(logits, wanted, reduction='none')
        cost = (cost * (wanted - logits.sigmoid()).abs().pow(2.0)).sum(-1)
        cost = cost + torch.log(ious + dynamic_soft_label_assigner.EPS) * -assigner.iou_weight
        strides_away = (priors[..., :2] - centres).pow(2).sum(-1).sqrt() / priors[..., 2]
        return cost + torch.pow(10, strides_away - assigner.soft_center_radius), ious


class YOLOXTargets(YOLOXHead):
    @torch.no_grad()
    def _get_targets_single(
        self,
        priors: Tensor,
        cls_preds: Tensor,
        decoded_bboxes: Tensor,
        objectness: Tensor,
        gt_instances: InstanceData,
        img_meta: dict,
        gt_instances_ignore: InstanceData | None = None,
    ) -> tuple:
        given = (
            priors,
            cls_preds,
            decoded_bboxes,
            objectness,
            gt_instances,
            img_meta,
            gt_instances_ignore,
        )
        if not (len(gt_instances) and _is_stock(self, SimOTAAssigner, [gt_instances])):
            return super()._get_targets_single(*given)
        boxes, assigner = gt_instances.bboxes, self.assigner
        points = (priors[:, :2] + priors[:, 2:] * 0.5)[:, None]
        centres, reach = (
            (boxes[:, :2] + boxes[:, 2:]) / 2.0,
            assigner.center_radius * priors[:, None, 2:],
        )
        in_box = _lie_within(points, boxes[:, :2], boxes[:, 2:])
        in_centre = _lie_within(points, centres - reach, centres + reach)
        candidates = (in_box | in_centre).any(1).nonzero()[:, 0]
        if not len(candidates):
            return super()._get_targets_single(*given)

        scores = (cls_preds.sigmoid() * objectness[:, None].sigmoid()).sqrt_()[candidates]
        found = decoded_bboxes[candidates]
        ious = _ious(found[:, None], boxes, _areas(found)[:, None] + _areas(boxes))
        is_class = functional.one_hot(gt_instances.labels.long(), self.num_classes).float()
        with torch.autocast('cuda', enabled=False):  # It refuses this loss.
            pairs = torch.broadcast_tensors(scores.float()[:, None], is_class)
            cost = functional.binary_cross_entropy(*pairs, reduction='none').sum(-1)
        cost = cost.to(scores.dtype) * assigner.cls_weight
        cost = cost + torch.log(ious + sim_ota_assigner.EPS) * -assigner.iou_weight
        cost = cost + ~(in_box & in_centre)[candidates] * sim_ota_assigner.INF
        rows, owners = to_device(
            match([lambda: (cost, ious)], assigner.candidate_topk), cost.device
        )

        places, targets = candidates[rows], boxes[owners]
        is_positive = torch.zeros_like(objectness, dtype=torch.bool).index_fill_(0, places, True)
        offsets = cls_preds.new_zeros(len(places), 4)
        if self.use_l1:
            offsets = self._get_l1_target(offsets, targets, priors[places])
        soft_labels = is_class[owners] * ious[rows, owners][:, None]
        presence = is_positive.to(objectness.dtype)[:, None]
        return is_positive, soft_labels, presence, targets, offsets, len(places)
