"""Steps MMEngine's schedulers through many steps at once, and quickly."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace

from mmengine.optim import _ParamScheduler


@contextmanager
def one_group_of_each_kind(schedulers: Sequence[_ParamScheduler]) -> Iterator[None]:
    """Within this block they see one of the groups that have the same values. The rest follow it.

    Under ``paramwise_cfg`` there are hundreds of groups, of three or four kinds.
    """
    optimizer = schedulers[0].optimizer
    is_stock = all(type(each).__module__.startswith(('mmengine.', 'mmdet.')) for each in schedulers)
    # A user's scheduler may treat a group by its number.
    if not is_stock or any(each.optimizer is not optimizer for each in schedulers):
        yield
        return
    groups = optimizer.param_groups
    per_group = [
        (vars(each), name)
        for each in schedulers
        for name, value in vars(each).items()
        if isinstance(value, list) and len(value) == len(groups)
    ]
    kinds = [
        repr([dict(group, params=None), [own[name][number] for own, name in per_group]])
        for number, group in enumerate(groups)
    ]
    chosen = {kind: number for number, kind in enumerate(kinds)}
    few = SimpleNamespace(
        **vars(optimizer) | dict(param_groups=[groups[n] for n in chosen.values()])
    )
    for own, name in per_group:
        own[name] = [own[name][number] for number in chosen.values()]
    for each in schedulers:
        each.optimizer = few
    yield
    for each in schedulers:
        each.optimizer = optimizer
    for own, name in per_group:
        values = dict(zip(chosen, own[name], strict=True))
        own[name] = [values[kind] for kind in kinds]
    for group, kind in zip(groups, kinds, strict=True):
        group.update(groups[chosen[kind]], params=group['params'])
