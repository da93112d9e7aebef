"""The loss that some weights have on some batches, found in the middle of training."""

import copy
import math
from typing import NamedTuple

import torch
from mmengine.dist import all_reduce
from mmengine.runner import Runner

from mmext.compat.runners import bare_model, training_loss
from mmext.core.errors import is_lost_contact
from mmext.core.protocols import DataBatch

from .backups import BufferBackup
from .defusing import WithoutNaN
from .snapshot import ModelParts, Snapshot


class TrialLoss(NamedTuple):
    """Means over the ranks."""

    loss: float
    spoilt: float  # How many operators gave a number that is not finite.


def trial_loss(runner: Runner, batches: list[DataBatch], weights: dict | None) -> TrialLoss | None:
    """With those weights, or the model's own. None for a model with a step of its own kind.

    It leaves no trace in the model or the random generators. Call it on every rank.
    """
    model, buffers = bare_model(runner), BufferBackup(runner.model)
    batches = copy.deepcopy(batches)
    before, tensors = Snapshot(ModelParts(model), None), model.state_dict()
    others = {n: t for n, t in (weights or {}).items() if torch.is_tensor(tensors.get(n))}
    own = {name: tensors[name].to('cpu', copy=True) for name in others}
    defuser = WithoutNaN(tames_layers=False)
    buffers.keep()
    model.train()
    try:
        with torch.no_grad(), runner.optim_wrapper.optim_context(model):
            for name, tensor in others.items():
                tensors[name].copy_(tensor)
            with defuser:
                loss = sum(training_loss(model, batch) for batch in batches) / len(batches)
    except Exception as error:
        if is_lost_contact(error):
            raise
        loss = math.nan  # Under the defuser, no model gives this.
    finally:
        for name, tensor in own.items():
            tensors[name].copy_(tensor)
        buffers.restore()
        before.restore()
    all_reduce(means := torch.tensor([float(loss), defuser.replacements]), 'mean')
    return None if means[0].isnan() else TrialLoss(*means.tolist())
