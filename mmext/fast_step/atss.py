"""ATSS's assigner, which GFL, TOOD and VFNet use too, without its loop over boxes and its masks."""

from itertools import accumulate

import torch
from mmdet.models.task_modules import AssignResult, ATSSAssigner
from mmdet.models.task_modules.assigners.atss_assigner import bbox_center_distance
from mmengine.structures import InstanceData

_UNASSIGNED = -100_000_000  # The overlap that mmdet reports for such a prior.
_LEAST_INSIDE = 0.01


class LooplessATSS(ATSSAssigner):
    def assign(
        self,
        pred_instances: InstanceData,
        num_level_priors: list[int],
        gt_instances: InstanceData,
        gt_instances_ignore: InstanceData | None = None,
    ) -> AssignResult:
        priors, boxes = pred_instances.priors, gt_instances.bboxes
        is_plain = self.alpha is None and torch.is_tensor(priors) and torch.is_tensor(boxes)
        ignores = self.ignore_iof_thr > 0 and gt_instances_ignore
        if ignores or not (is_plain and len(priors) and len(boxes)):
            return super().assign(
                pred_instances, num_level_priors, gt_instances, gt_instances_ignore
            )
        priors = priors[:, :4]
        overlaps = self.iou_calculator(priors, boxes)
        levels = bbox_center_distance(boxes, priors).split(list(num_level_priors))
        nearest = torch.cat(
            [
                level.topk(min(self.topk, len(level)), dim=0, largest=False).indices + start
                for level, start in zip(levels, accumulate([0, *num_level_priors]), strict=False)
            ]
        )
        theirs = overlaps.gather(0, nearest)
        centres = ((priors[:, :2] + priors[:, 2:]) / 2.0)[nearest]
        margins = torch.minimum(centres - boxes[:, :2], boxes[:, 2:] - centres).amin(-1)
        is_positive = (theirs >= theirs.mean(0) + theirs.std(0)) & (margins > _LEAST_INSIDE)
        claims = theirs.masked_fill(~is_positive, _UNASSIGNED)
        best, owners = (
            torch.full_like(overlaps, _UNASSIGNED).scatter_(0, nearest, claims).max(dim=1)
        )
        is_free = best == _UNASSIGNED
        labels = gt_instances.labels[owners].long().masked_fill(is_free, -1)
        return AssignResult(len(boxes), (owners + 1).masked_fill(is_free, 0), best, labels=labels)
