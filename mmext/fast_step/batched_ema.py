"""Updates a model's moving average in a few launches, and not tensor by tensor."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from mmengine.model import BaseAveragedModel
from torch import nn

from mmext.compat.classes import is_exactly, loaded_classes, mix_in
from mmext.compat.sources import Sources
from mmext.compat.torch_internals import TensorList, fit_a_list

_UPDATE = 'mmengine.model.BaseAveragedModel.update_parameters'
AVERAGES = {
    path: Sources((_UPDATE, f'{path}.avg_func'), known)
    for path, known in {
        'mmengine.model.ExponentialMovingAverage': ('f3552e3e769d',),
        'mmengine.model.MomentumAnnealingEMA': ('16450d679c6f',),
        'mmdet.models.layers.ExpMomentumEMA': ('1f3aae8a9d0a', 'e06a3ff21bba'),
    }.items()
}
_Pair = tuple[torch.Tensor, torch.Tensor]


def _rounds(pairs: Iterable[_Pair]) -> list[tuple[TensorList, TensorList]]:
    """Lists of targets and of their sources, in which no two targets share memory.

    A weight that layers share is averaged once for each of its names, as in RTMDet's head. One
    kernel cannot do that twice.
    """
    turns: Counter[int] = Counter()
    rounds: dict[tuple, tuple[TensorList, TensorList]] = defaultdict(
        lambda: (TensorList(), TensorList())
    )
    for target, source in pairs:
        turns[memory := target.untyped_storage().data_ptr()] += 1
        targets, sources = rounds[turns[memory], target.dtype]
        targets.append(target)
        sources.append(source)
    return list(rounds.values())


class BatchedEMA(BaseAveragedModel):
    """The class's own ``avg_func`` does the arithmetic, on whole lists of tensors."""

    steps: torch.Tensor

    @torch.no_grad()
    def update_parameters(self, model: nn.Module) -> None:
        steps, devices = int(self.steps), {next(m.parameters()).device for m in (self, model)}
        if not steps or len(devices) > 1:
            return super().update_parameters(model)
        if steps % self.interval == 0:
            sources = model.state_dict() if self.update_buffers else dict(model.named_parameters())
            averages = self.avg_parameters.items()
            pairs = ((one, sources[name]) for name, one in averages if one.is_floating_point())
            for targets, values in _rounds(pairs):
                self.avg_func(targets, values, self.steps)
        if not self.update_buffers:
            for targets, values in _rounds(
                zip(self.module.buffers(), model.buffers(), strict=False)
            ):
                targets.copy_(values)
        self.steps += 1
        return None


def adopt_average(average: nn.Module) -> bool:
    is_stock = fit_a_list([*average.parameters(), *average.buffers()]) and any(
        is_exactly(average, *loaded_classes(path)) and sources.are_known()
        for path, sources in AVERAGES.items()
    )
    if is_stock:
        mix_in(average, BatchedEMA)
    return is_stock
