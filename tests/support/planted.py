"""Jobs whose training steps run out of memory at chosen allocations."""

import copy
from functools import partial

from tests.engine.jobs import state_of

from .gpu import Allocations
from .runs import On, build, findings


def plant(runner, points):
    """``points`` maps a step, from 0, to the allocation that fails in its first attempt.

    Returns a dict that will hold each step's counts of allocations.
    """
    counts = {}

    def on_the_device(train_step, *args, **kwargs):
        if runner.iter in counts:
            return train_step(*args, **kwargs)
        with Allocations(fail_at=points.get(runner.iter)) as device:
            counts[runner.iter] = device.allocations
            count_until_backward_ends(device)
            outputs = train_step(*args, **kwargs)
        counts[runner.iter]['all backward'] = device.allocations['backward']
        return outputs

    def count_until_backward_ends(device):
        def freeze(_):
            counts[runner.iter] = device.allocations.copy()

        for hook in hooks:
            hook.remove()
        trained = (p for p in runner.model.parameters() if p.requires_grad)
        hooks[:] = [p.register_post_accumulate_grad_hook(freeze) for p in trained]

    hooks = []
    runner.model.train_step = partial(on_the_device, runner.model.train_step)
    return counts


def unbroken(folder, config, hooks=()):
    """The final state without the retry, and each step's allocations up to its last gradient."""
    config = copy.deepcopy(config)
    config['resilience'] = config.get('resilience', {}) | dict(on_oom='raise')
    runner = build(folder / 'unbroken', config, hooks)
    counts = plant(runner, {})
    runner.train()
    return state_of(runner), counts


def broken(folder, config, points, hooks=()):
    """The final state, and the steps, from 0, that this rank has recovered."""
    steps = []
    count = On(before_train_iter=lambda runner, **_: steps.append(runner.iter))
    runner = build(folder / 'broken', copy.deepcopy(config), [count, *hooks])
    plant(runner, points)
    runner.train()
    assert steps == list(range(runner.iter)), 'hooks must run once a step'
    own = [found for found in findings(folder / 'broken') if found['rank'] == runner.rank]
    assert 'non_finite' not in [found['kind'] for found in own], 'a skipped step proves nothing'
    return state_of(runner), [f['step'] - 1 for f in own if f['kind'] == 'oom_recovered']


def spread(counts, steps):
    """A point for each of the steps, from the first allocation to the last gradient."""
    points = {}
    for number, step in enumerate(steps):
        part = ('backward', 'forward')[number % 2]  # Also the very first step fails going back.
        share = (number // 2 + (part == 'backward')) / ((len(steps) + 1) // 2)
        points[step] = part, int(share * (counts[step][part] - 1))
    return points
