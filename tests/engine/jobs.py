"""Runs a job whole, and again from a checkpoint, for comparison."""

import copy
import functools
import operator
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from mmengine.hooks import EMAHook

import mmext
from mmext.monitor.records.run_records import RunRecords
from tests.support.faults import fault, with_faults
from tests.support.ranks import started
from tests.support.runs import On, build
from tests.support.toy import numbers_into, toy_config, toy_loader

EPOCHS = dict(type='EpochBasedTrainLoop', max_epochs=3)
STEPS = dict(type='IterBasedTrainLoop', max_iters=20)
LOOPS = dict(epochs=EPOCHS, steps=STEPS)
EVERY_STEP = dict(type='CheckpointHook', by_epoch=False, interval=1)


def job(loop, loader=None, **overrides):
    """With accumulation, EMA, a warm-up, a schedule and no seed. It saves after every step."""
    cosine = dict(by_epoch=True, T_max=3, end=3, convert_to_iter_based=True)
    by_epoch = 'max_epochs' in loop
    config = toy_config(
        loop,
        loader,
        runner_type='ResilientRunner',
        # Sharing forks a process for each dataset. Tests that give their own resilience keep it.
        resilience=dict(hooks=False, share_datasets=False),
        default_scope=None,
        default_hooks=dict(checkpoint=EVERY_STEP),
        custom_hooks=[dict(type='EMAHook', momentum=0.1, update_buffers=True)],
        param_scheduler=[
            dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=4),
            dict(type='CosineAnnealingLR', **(cosine if by_epoch else dict(by_epoch=False))),
        ],
        log_processor=dict(by_epoch=by_epoch),
    )
    config['optim_wrapper']['accumulative_counts'] = 4
    return config | overrides


def with_validation(config, interval):
    return config | dict(
        train_cfg=config['train_cfg'] | dict(val_interval=interval),
        val_dataloader=toy_loader(sizes=(4,)),
        val_cfg={},
        val_evaluator=dict(type='MeanError'),
    )


def resuming(config, checkpoint):
    return config | dict(resume=True, load_from=str(checkpoint))


class Outcome(NamedTuple):
    state: dict  # Weights, buffers and their averages, as lists.
    batches: list
    epochs: list  # Of each batch.
    rates: list  # After each step.
    seed: int
    last_step: int  # As the runner foresaw it.


def train(rank, work_dir, config, hooks=()):
    batches, epochs, rates = [], [], []

    def note(runner, **_):
        epochs.append(runner.epoch)
        rates.append(runner.optim_wrapper.get_lr()['lr'][0])

    runner = build(
        work_dir, config, [numbers_into(batches), On(100, after_train_iter=note), *hooks]
    )
    runner.train()
    # Left to the garbage collector, each persistent worker takes 5 s to stop.
    runner.train_dataloader._iterator = None
    return Outcome(state_of(runner), batches, epochs, rates, runner.seed, runner.max_iters)


def state_of(runner):
    averages = [hook.ema_model for hook in runner.hooks if isinstance(hook, EMAHook)]
    state = torch.nn.ModuleList([runner.model, *averages]).state_dict()
    assert all(tensor.isfinite().all() for tensor in state.values())
    return {name: tensor.tolist() for name, tensor in state.items()}


both_loops = pytest.mark.parametrize('loop', LOOPS.values(), ids=LOOPS)


def saving(config, **options):
    """The config with these options for CheckpointHook, or without the hook."""
    hook = dict(type='CheckpointHook', **options) if options else None
    return config | dict(default_hooks=dict(checkpoint=hook))


def outcomes(function, *args, ranks=2):
    """Each rank's result, or its traceback, or None if it was killed."""
    with started(function, ranks, *args) as ranks_job:
        return [outcome and outcome[1] for outcome in ranks_job.outcomes()]


def states(results):
    return [result.state for result in results]


def report(work_dir):
    return RunRecords.load(Path(work_dir)).as_json()


def edited(config, edits):
    """A copy, in which each value replaces what was at its dotted key."""
    config = copy.deepcopy(config)
    for key, value in edits.items():
        *parents, last = key.split('.')
        functools.reduce(operator.getitem, parents, config)[last] = value
    return config


def stopped_after(step, work_dir, config):
    with pytest.raises(mmext.JobStopped):
        train(0, work_dir, with_faults(config, fault('signal_rank', step - 1, name='SIGTERM')))
