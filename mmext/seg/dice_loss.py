"""A loss in which a rare class counts as much as a common one."""

import torch
from torch import nn

from mmext.geo.stitching.blending import NO_CLASS


class BalancedDiceLoss(nn.Module):
    """One less the mean Dice score of the classes that a batch has. Use it with cross entropy.

    mmseg's ``DiceLoss`` pools all classes, and takes ignored pixels for mistakes.
    """

    loss_name = 'loss_dice'

    def __init__(self, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def forward(
        self,
        logits: torch.Tensor,
        labels: torch.Tensor,
        weight: torch.Tensor | None = None,
        ignore_index: int = NO_CLASS,
    ) -> torch.Tensor:
        """``logits`` is N x C x H x W. ``weight`` has a number for each pixel, as from OHEM."""
        # In float32, since the sums would overflow under AMP.
        logits, labels = logits.float().flatten(2), labels.flatten(1)[:, None]
        if logits.shape[1] == 1:  # Its softmax is then the sigmoid.
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
        counted = (labels != ignore_index) * (1.0 if weight is None else weight.view_as(labels))
        shares = logits.softmax(dim=1) * counted
        is_true = labels == torch.arange(logits.shape[1], device=labels.device)[:, None]
        hits, predicted, true = (
            pixels.sum(dim=(0, 2)) for pixels in (shares * is_true, shares, counted * is_true)
        )
        losses = (1 - 2 * hits / (predicted + true).clamp(min=1)) * (true > 0)
        return self.loss_weight * losses.sum() / (true > 0).sum().clamp(min=1)
