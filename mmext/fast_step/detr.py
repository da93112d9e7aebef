"""The losses of DETR and its descendants, for all decoder layers at once.

What boxes need is plain arithmetic, which rounds alike anywhere in a tensor. The scores go layer by
layer through mmdet's own costs and losses, since a CPU's sigmoid does not.
"""

from typing import NamedTuple

import numpy as np
import torch
from mmdet.models.dense_heads import DETRHead, DINOHead
from mmdet.models.losses import GIoULoss, L1Loss, QualityFocalLoss
from mmdet.models.losses.iou_loss import giou_loss
from mmdet.models.losses.smooth_l1_loss import l1_loss
from mmdet.models.task_modules import BBoxL1Cost, HungarianAssigner, IoUCost
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_xyxy_to_cxcywh
from mmdet.utils import reduce_mean
from mmengine.structures import InstanceData
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from mmext.compat.classes import has_replaced_method, is_exactly
from mmext.compat.torch_internals import has_hooks

from .transfer import to_device

_TERMS = 'loss_cls', 'loss_bbox', 'loss_iou'
# Of queries and boxes, whose costs are worked out at once. That takes about 40 MiB.
_MOST_PAIRS = 2**19


class QueryTargets(NamedTuple):
    """The tensors go by layer, and then by the queries of all images."""

    labels: Tensor
    label_weights: Tensor
    boxes: Tensor
    box_weights: Tensor
    positives: int  # In one layer.
    negatives: int


def _image_sizes(metas: list[dict], like: Tensor) -> Tensor:
    """Images x 1 x 4, to scale boxes by."""
    sizes = [[[width, height] * 2] for height, width in (meta['img_shape'] for meta in metas)]
    return to_device(torch.tensor(sizes, dtype=like.dtype), like.device)


class DETRLosses(DETRHead):
    """Goes behind the head's class, whose ``loss_by_feat`` adds the encoder's terms to DETR's."""

    def _is_stock(self) -> bool:
        """Asked in each step, since a hook may replace a part."""
        return (
            not (has_replaced_method(self) or has_hooks(self.loss_bbox) or has_hooks(self.loss_iou))
            and is_exactly(self.assigner, HungarianAssigner)
            and is_exactly(self.loss_bbox, L1Loss)
            and is_exactly(self.loss_iou, GIoULoss)
            and self.loss_bbox.reduction == self.loss_iou.reduction == 'mean'
            and not isinstance(self.loss_cls, QualityFocalLoss)
        )

    def loss_by_feat(
        self,
        all_layers_cls_scores: Tensor,
        all_layers_bbox_preds: Tensor,
        batch_gt_instances: list[InstanceData],
        batch_img_metas: list[dict],
        batch_gt_instances_ignore: list | None = None,
    ) -> dict[str, Tensor]:
        given = all_layers_cls_scores, all_layers_bbox_preds, batch_gt_instances, batch_img_metas
        if batch_gt_instances_ignore is not None or not self._is_stock():
            return super().loss_by_feat(*given, batch_gt_instances_ignore)
        *earlier, last = zip(*self._matched_losses(*given), strict=True)
        losses = dict(zip(_TERMS, last, strict=True))
        for number, layer in enumerate(earlier):
            losses |= {f'd{number}.{name}': loss for name, loss in zip(_TERMS, layer, strict=True)}
        return losses

    def loss_by_feat_single(
        self,
        cls_scores: Tensor,
        bbox_preds: Tensor,
        batch_gt_instances: list[InstanceData],
        batch_img_metas: list[dict],
    ) -> tuple:
        truth = batch_gt_instances, batch_img_metas
        if not self._is_stock():
            return super().loss_by_feat_single(cls_scores, bbox_preds, *truth)
        return tuple(
            only for (only,) in self._matched_losses(cls_scores[None], bbox_preds[None], *truth)
        )

    def _matched_losses(
        self, scores: Tensor, boxes: Tensor, truths: list[InstanceData], metas: list[dict]
    ) -> tuple:
        """Scores and boxes go by layer, image and query."""
        sizes = _image_sizes(metas, boxes)
        in_pixels = bbox_cxcywh_to_xyxy(boxes.detach()) * sizes
        owners = self._match(scores.detach(), in_pixels, truths, metas)
        positives = int((owners[0] >= 0).sum())
        owners = to_device(owners, boxes.device).flatten(1)
        shares = torch.cat([truth.bboxes / size for truth, size in zip(truths, sizes, strict=True)])
        # A last row for the background, which the owner -1 finds.
        true_boxes = functional.pad(bbox_xyxy_to_cxcywh(shares), (0, 0, 0, 1))[owners]
        labels = functional.pad(
            torch.cat([t.labels for t in truths]), (0, 1), value=self.num_classes
        )
        box_weights = (owners >= 0).to(shares.dtype)[..., None].expand_as(true_boxes)
        targets = QueryTargets(
            labels[owners].long(),
            shares.new_ones(owners.shape),
            true_boxes,
            box_weights,
            positives,
            owners.shape[1] - positives,
        )
        return self._losses(scores, boxes, targets, sizes)

    def _match(
        self, scores: Tensor, in_pixels: Tensor, truths: list[InstanceData], metas: list[dict]
    ) -> np.ndarray:
        """Each query's box, numbered through all images, or -1."""
        owners, start = np.full(scores.shape[:3], -1), 0
        for image, (truth, meta) in enumerate(zip(truths, metas, strict=True)):
            at_once = max(1, _MOST_PAIRS // max(1, scores.shape[2] * len(truth)))
            for first in range(0, len(scores), at_once) if len(truth) else ():
                part = slice(first, first + at_once), image
                costs = self._costs(scores[part], in_pixels[part], truth, meta).cpu()
                for own, cost in zip(owners[part], costs, strict=True):
                    queries, matches = linear_sum_assignment(cost)
                    own[queries] = start + matches
            start += len(truth)
        return owners

    def _costs(self, scores: Tensor, boxes: Tensor, truth: InstanceData, meta: dict) -> Tensor:
        """Of one image, by layer, query and box."""
        layers = [InstanceData(scores=s, bboxes=b) for s, b in zip(scores, boxes, strict=True)]
        together, terms = InstanceData(bboxes=boxes.flatten(0, 1)), []
        for cost in self.assigner.match_costs:
            given = dict(gt_instances=truth, img_meta=meta)
            if is_exactly(cost, BBoxL1Cost) or is_exactly(cost, IoUCost):
                terms.append(cost(pred_instances=together, **given).chunk(len(layers)))
            else:
                terms.append([cost(pred_instances=layer, **given) for layer in layers])
        return torch.stack([torch.stack(parts).sum(dim=0) for parts in zip(*terms, strict=True)])

    def _losses(self, scores: Tensor, boxes: Tensor, targets: QueryTargets, sizes: Tensor) -> tuple:
        """Each of the three terms, for each layer."""
        weighted = targets.positives * 1.0 + targets.negatives * self.bg_cls_weight
        to_average = [scores.new_tensor([weighted])] if self.sync_cls_avg_factor else []
        weighted = max(reduce_mean(to_average[0]) if to_average else weighted, 1)
        of_classes = [
            self.loss_cls(own.flatten(0, 1), labels, weights, avg_factor=weighted)
            if len(labels)
            else scores.new_zeros(1)
            for own, labels, weights in zip(scores, *targets[:2], strict=True)
        ]
        to_average.append(of_classes[0].new_tensor([targets.positives]))
        positives = reduce_mean(to_average[-1]).clamp(min=1).item()
        # mmdet averages the same counts for each layer, and a rank that a hook has sent its way
        # would wait for ever for the others.
        for count in to_average * (len(scores) - 1):
            reduce_mean(count)

        shares, true_shares = boxes.flatten(1, 2), targets.boxes
        factors = sizes.expand(-1, boxes.shape[2], -1).flatten(0, 1)
        pixels = [bbox_cxcywh_to_xyxy(each) * factors for each in (shares, true_shares)]
        if not targets.positives:  # mmdet's losses then take a way of their own.
            return of_classes, *(
                [loss(*layer, avg_factor=positives) for layer in zip(*pair, targets.box_weights)]  # noqa: B905
                for loss, pair in ((self.loss_bbox, (shares, true_shares)), (self.loss_iou, pixels))
            )
        weights, count = targets.box_weights, positives + torch.finfo(torch.float32).eps
        overlaps = giou_loss(*pixels, weights[..., 0], 'none', eps=self.loss_iou.eps)
        distances = l1_loss(shares, true_shares, weights, 'none').flatten(1)
        return of_classes, *(
            (loss.loss_weight * (each.sum(1) / count)).unbind()
            for loss, each in ((self.loss_bbox, distances), (self.loss_iou, overlaps))
        )


class DINOLosses(DINOHead):
    """For a head that has ``DETRLosses`` too. All layers denoise towards the same targets."""

    def loss_dn(
        self,
        all_layers_denoising_cls_scores: Tensor,
        all_layers_denoising_bbox_preds: Tensor,
        batch_gt_instances: list[InstanceData],
        batch_img_metas: list[dict],
        dn_meta: dict[str, int],
    ) -> tuple:
        scores, boxes = all_layers_denoising_cls_scores, all_layers_denoising_bbox_preds
        truth = batch_gt_instances, batch_img_metas, dn_meta
        if not self._is_stock():
            return super().loss_dn(scores, boxes, *truth)
        *by_image, positives, negatives = self.get_dn_targets(*truth)
        whole = (each.expand(len(scores), *each.shape) for each in map(torch.cat, by_image))
        targets = QueryTargets._make([*whole, positives, negatives])
        return self._losses(scores, boxes, targets, _image_sizes(batch_img_metas, boxes))
