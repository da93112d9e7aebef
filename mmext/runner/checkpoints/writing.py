"""Keeps a checkpoint that is cut short, or that has spoilt weights, from ever appearing."""

import re
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import torch

from mmext.core import whole_files
from mmext.core.errors import DeliberateError

POINTER = 'last_checkpoint'  # MMEngine's file with the path of the newest checkpoint.
OWN_NAME = re.compile(r'step_(\d+)\.pth')  # Of the checkpoints that the runner writes itself.


def whole_or_absent(path: Path) -> AbstractContextManager[Path]:
    remedy = (
        'The earlier checkpoints are whole. Make room for one more than max_keep_ckpts, and go on '
        'with --resume.'
    )
    return whole_files.whole_or_absent(path, remedy)


def remove_partial_files(folder: Path) -> None:
    """Those of a run that was killed while it saved."""
    for path in folder.glob(whole_files.PARTIAL.format('*')):
        with suppress(FileNotFoundError):
            path.unlink()


def refuse_spoilt_weights(model: torch.nn.Module, step: int) -> None:
    """An update can overflow although its gradients were finite."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not trained:
        return
    finite = torch.stack([parameter.isfinite().all() for parameter in trained.values()]).tolist()
    if not all(finite):
        raise DeliberateError(
            f'{list(trained)[finite.index(False)]} is not finite by step {step + 1}, so no '
            'checkpoint is written. Lower the learning rate or set clip_grad, and go on from an '
            'earlier checkpoint.'
        )
