"""Steps an optimizer in as few groups as have different settings.

``paramwise_cfg`` makes a group for each parameter, and torch launches its kernels group by group.
"""

from collections.abc import Callable, Iterable

import torch
from torch.optim import Optimizer

from mmext.compat.classes import mix_in, overrides, plain_class
from mmext.compat.torch_internals import fit_a_list

# These update each number by itself, so it does not matter which tensors share a group.
_ELEMENTWISE = torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop
# An update needs a temporary copy of its whole group, and a larger one saves no launch on a GPU.
_MOST_NUMBERS = 2**26


def merge_groups(groups: list[dict], settings: Iterable[str]) -> list[dict]:
    # Lists, since a setting such as betas may be one, and so cannot be a key.
    kinds: list[list] = []
    merged: list[dict] = []
    sizes: list[int] = []
    for group in groups:
        kind, size = list(map(group.get, settings)), sum(map(torch.numel, group['params']))
        if kind in kinds and sizes[place := kinds.index(kind)] + size <= _MOST_NUMBERS:
            merged[place]['params'] += group['params']
            sizes[place] += size
        else:  # In front, so that it is found before a full group of its kind.
            kinds.insert(0, kind)
            merged.insert(0, {**group, 'params': list(group['params'])})
            sizes.insert(0, size)
    return merged[::-1]


class MergedGroups(Optimizer):
    """Its groups are merged only within ``step``, so schedulers and checkpoints see the config's."""

    param_groups: list[dict]

    def step(self, closure: Callable | None = None) -> float | None:
        groups = self.param_groups
        is_watched = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if len(groups) > 1 and not (closure or is_watched):
            self.param_groups = merge_groups(groups, self.defaults)
        try:
            return super().step(closure)
        finally:
            self.param_groups = groups

    # Or torch would wrap this method too, and call the optimizer's hooks twice.
    step.hooked = True  # type: ignore[attr-defined]


def adopt_optimizer(optimizer: Optimizer) -> bool:
    is_stock = (
        plain_class(optimizer) in _ELEMENTWISE
        and not overrides(optimizer, 'step', *_ELEMENTWISE)
        and all(fit_a_list(group['params']) for group in optimizer.param_groups)
    )
    if is_stock:
        mix_in(optimizer, MergedGroups)
    return is_stock
