"""A snapshot puts a model back to its own moment, though it reuses what earlier ones found."""

import copy

import pytest
import torch

from mmext.engine.recovery.snapshot import ModelParts, Snapshot


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.count, self.total = 0, torch.zeros(())
        self.state = dict(first=[], second=[1], seen={0: True})

    def add(self, inner):
        self.inner = inner
        return self

    def view(self):
        return copy.deepcopy((self.count, self.total.item(), self.state))


CHANGES = dict(
    attribute=lambda m: setattr(m, 'count', m.count + 1),
    tensor=lambda m: m.total.add_(1),
    item=lambda m: m.state['second'].append(m.state['second'].pop() + 1),
    key=lambda m: m.state['seen'].update({m.state['seen'].popitem()[0] + 1: True}),
    moved=lambda m: m.state['first'].append(m.state['second'].pop() if m.state['second'] else 2),
)


@pytest.mark.parametrize('change', CHANGES)
def test_a_change_between_steps_stays_and_one_within_a_step_goes(change):
    model = Stateful()
    parts = ModelParts(Stateful().add(model))
    Snapshot(parts, None)
    CHANGES[change](model)
    expected, snapshot = model.view(), Snapshot(parts, None)
    CHANGES[change](model)
    assert model.view() != expected
    snapshot.restore()
    assert model.view() == expected
