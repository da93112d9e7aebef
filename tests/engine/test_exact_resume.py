"""A resumed run is the unbroken run."""

import random

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATA_SAMPLERS, MODELS
from torch.utils.data import DataLoader, DistributedSampler, Sampler

from mmext.engine.checkpoint import rank_state
from tests.support.detectors import detector_config
from tests.support.ranks import run_ranks
from tests.support.runs import On, build, log_text
from tests.support.toy import Jitter, Numbered, ToyNet, toy_loader

from .jobs import EPOCHS, EVERY_STEP, LOOPS, STEPS, job, resuming, train, with_validation


@DATA_SAMPLERS.register_module(force=True)
class OwnGenerator(Sampler):
    """Uses its seed up at once, ignores epochs, and gives more draws than its len()."""

    def __init__(self, dataset, seed):
        self.size, self.rng = len(dataset), np.random.default_rng(seed)

    def __len__(self):
        return self.size - 4

    def __iter__(self):
        return iter(self.rng.permutation(self.size).tolist())


@DATA_SAMPLERS.register_module(force=True)
class GlobalGenerator(Sampler):
    """Draws for ever, from the generator that transforms use too."""

    def __init__(self, dataset, seed):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __iter__(self):
        while True:
            yield np.random.randint(len(self.dataset))


STOCK = 'mmdet.datasets.samplers.'
MIX = dict(type='MultiDataSampler', dataset_ratio=[1, 2])
PLANNED = 'MultiDataAspectRatioBatchSampler'
SOURCES = dict(batch_size=2, source_ratio=[1, 1])
SAMPLERS = dict(
    default=('DefaultSampler', None),
    tiles=('TileSampler', 'AspectRatioBatchSampler'),
    planned=(MIX, dict(type=PLANNED, even_mix=True)),
    infinite=('InfiniteSampler', 'AspectRatioBatchSampler'),
    infinite_planned=('InfiniteSampler', PLANNED),
    class_aware=('ClassAwareSampler', f'{STOCK}AspectRatioBatchSampler'),
    sources=(dict(type='MultiSourceSampler', **SOURCES), None),
    grouped_sources=(dict(type='GroupMultiSourceSampler', **SOURCES), None),
    own_generator=('OwnGenerator', None),
    global_generator=('GlobalGenerator', None),
)


@pytest.mark.parametrize('loop', LOOPS)
@pytest.mark.parametrize('name', SAMPLERS)
def test_any_sampler_resumes_exactly_and_loads_no_skipped_sample(tmp_path, name, loop):
    journal = tmp_path / 'loaded'
    sizes = (24,) if name == 'class_aware' else (10, 14)
    loader = toy_loader(*SAMPLERS[name], sizes, str(journal))
    config = job(LOOPS[loop], loader, default_scope='mmdet')
    whole = train(0, tmp_path, config)
    # The last step of the first epoch, and a step within an accumulation in the second.
    for step in (12, random.Random(name).choice([13, 14, 15, 17, 18])):
        journal.unlink()
        rest = train(0, tmp_path / str(step), resuming(config, tmp_path / f'iter_{step}.pth'))
        assert rest.batches == whole.batches[step:] and rest.state == whole.state
        assert journal.read_text().split() == [str(n) for batch in rest.batches for n in batch]
        log = log_text(tmp_path / str(step))
        assert f'iter_{step}.pth, after step {step}' in log and 'order of samples is exact.' in log
        assert ('accumulated gradients' in log) == (step != 12) and 'is lost' not in log


@pytest.mark.parametrize('loop', LOOPS)
def test_any_number_of_workers(tmp_path, loop):
    def config(**workers):
        return job(LOOPS[loop], toy_loader(**workers))

    whole = train(0, tmp_path, config(num_workers=2, persistent_workers=True))
    for workers in (0, 1):
        resumed = resuming(config(num_workers=workers), tmp_path / 'iter_7.pth')
        assert train(0, tmp_path / str(workers), resumed).state == whole.state


def test_each_sample_gets_other_random_numbers_each_time(tmp_path):
    inputs = []
    look = On(
        before_train_iter=lambda _, batch_idx, data_batch: inputs.extend(data_batch['inputs'])
    )
    train(0, tmp_path, job(EPOCHS, toy_loader(num_workers=2), default_hooks={}), [look])
    noises = {round(float(image[0, 0, 0] - image[0, 0, 1]), 6) for image in inputs}
    assert len(noises) == len(inputs) == 72


def unbroken_and_resumed(rank, work_dir, config, steps):
    whole = train(rank, work_dir, config)
    resumed = [train(rank, work_dir / 'again', resuming(config, work_dir / n)) for n in steps]
    return whole, resumed


@pytest.mark.parametrize('loop', LOOPS)
def test_three_ranks_with_a_seed_each(tmp_path, loop):
    config = job(LOOPS[loop], randomness=dict(seed=None, diff_rank_seed=True))
    outcomes = run_ranks(unbroken_and_resumed, 3, tmp_path, config, ['iter_3.pth', 'iter_9.pth'])
    assert all(rest.state == whole.state for whole, resumed in outcomes for rest in resumed)
    assert outcomes[0][0].state != outcomes[1][0].state  # Each has its own BatchNorm statistics.


def test_sampler_that_uses_the_global_generator_follows_each_ranks_seed(tmp_path):
    randomness = dict(seed=None, diff_rank_seed=True)
    config = job(STEPS, toy_loader('GlobalGenerator'), randomness=randomness)
    outcomes = run_ranks(unbroken_and_resumed, 2, tmp_path, config, ['iter_5.pth'])
    assert all(rest.batches == whole.batches[5:] for whole, (rest,) in outcomes)
    first, second = (whole.batches for whole, _ in outcomes)
    assert first != second and 'not exact' not in log_text(tmp_path / 'again')
    alone = train(0, tmp_path / 'alone', resuming(config, tmp_path / 'iter_5.pth'))
    assert alone.batches == [one + other for one, other in zip(first[5:], second[5:], strict=True)]


def test_shuffling_loader_made_in_python_follows_the_runners_seed(tmp_path):
    def order(seed):
        loader = DataLoader(Numbered(24), 2, shuffle=True, collate_fn=pseudo_collate)
        return train(0, tmp_path, job(STEPS, loader, randomness=dict(seed=seed))).batches

    assert order(1) == order(1) != order(2)


@MODELS.register_module(force=True)
class Branching(ToyNet):
    def __init__(self):
        super().__init__()
        self.rare = torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs, number, mode='tensor'):
        loss = super().forward(inputs, number, mode)['loss']
        return dict(loss=loss * self.rare if number[0] % 6 == 0 else loss)


def test_parameter_that_was_used_only_before_the_checkpoint(tmp_path):
    # Unshuffled, rank 0 uses it in the first step, and no rank in the other two of the accumulation.
    loader = toy_loader(dict(type='DefaultSampler', shuffle=False))
    config = job(STEPS, loader, model=dict(type='Branching'), find_unused_parameters=True)
    config['optim_wrapper']['accumulative_counts'] = 3
    for whole, (rest,) in run_ranks(unbroken_and_resumed, 2, tmp_path, config, ['iter_1.pth']):
        assert rest.state == whole.state


def as_on_gpus(rank, *args):
    rank_state.keeps_each_ranks_gradients = lambda device: False
    return unbroken_and_resumed(rank, *args)


def test_sum_of_the_gradients_gives_the_same_update(tmp_path):
    (whole, (rest,)), _ = run_ranks(as_on_gpus, 2, tmp_path, job(STEPS), ['iter_6.pth'])
    states = torch.load(tmp_path / 'iter_6.pth', weights_only=False)['mmext']['ranks']
    assert [bool(state['gradients']) for state in states] == [True, False]
    for name, values in whole.state.items():
        np.testing.assert_allclose(rest.state[name], values, atol=1e-6)


@pytest.mark.parametrize('checkpoint', ['epoch_1.pth', 'epoch_2.pth', 'epoch_3.pth'])
def test_validation_that_was_due_still_drives_the_schedule(tmp_path, checkpoint):
    plateau = dict(type='ReduceOnPlateauLR', monitor='toy/loss', rule='greater', patience=0)
    config = with_validation(job(EPOCHS, param_scheduler=[plateau], default_hooks={}), 1)
    whole, scores = train(0, tmp_path, config), []
    note = On(after_val_epoch=lambda runner, metrics: scores.append(runner.epoch))
    rest = train(0, tmp_path / 'again', resuming(config, tmp_path / checkpoint), [note])
    assert rest.state == whole.state and whole.rates[-1] < whole.rates[0]
    assert scores == list(range(int(checkpoint[6]), 4))


@pytest.mark.parametrize('loop', LOOPS)
def test_validation_that_is_in_the_checkpoint_is_not_repeated(tmp_path, loop):
    by_epoch, validated = loop == 'epochs', []
    # A new best score makes CheckpointHook save the last checkpoint again.
    saving = dict(EVERY_STEP, by_epoch=by_epoch, save_best='toy/loss', rule='less')
    config = job(LOOPS[loop], default_hooks=dict(checkpoint=saving))
    config = with_validation(config, 1 if by_epoch else 12)
    whole = train(0, tmp_path, config)
    note = On(after_val=lambda runner: validated.append(runner.iter))
    checkpoint = tmp_path / ('epoch_1.pth' if by_epoch else 'iter_12.pth')
    assert train(0, tmp_path / 'again', resuming(config, checkpoint), [note]).state == whole.state
    assert validated == ([24, 36] if by_epoch else [20])


def test_early_stopping_keeps_its_count(tmp_path):
    stopping = dict(type='EarlyStoppingHook', monitor='toy/loss', min_delta=1e9, patience=3)
    config = with_validation(job(EPOCHS | dict(max_epochs=9), custom_hooks=[stopping]), 1)
    whole = train(0, tmp_path, config)
    rest = train(0, tmp_path / 'again', resuming(config, tmp_path / 'iter_30.pth'))
    assert len(whole.batches) == 48 and rest.batches == whole.batches[30:]


def test_early_stopping_is_counted_in_a_checkpoint_that_is_saved_again(tmp_path):
    # Each score is a new best for CheckpointHook, and no improvement for EarlyStoppingHook.
    falling = On(20, after_val_epoch=lambda runner, metrics: metrics.update(loss=-runner.epoch))
    stopping = dict(type='EarlyStoppingHook', monitor='loss', min_delta=1e9, patience=3)
    saving = dict(type='CheckpointHook', interval=1, save_best='loss', rule='less')
    config = job(EPOCHS | dict(max_epochs=9), custom_hooks=[stopping])
    config = with_validation(config | dict(default_hooks=dict(checkpoint=saving)), 1)
    whole = train(0, tmp_path, config, [falling])
    rest = train(0, tmp_path / 'again', resuming(config, tmp_path / 'epoch_2.pth'), [falling])
    assert len(whole.batches) == 48 and rest.batches == whole.batches[24:]


@pytest.mark.parametrize('step', [7, 12, 19])
def test_resume_lands_on_the_right_side_of_a_pipeline_switch(tmp_path, step):
    switch = dict(type='PipelineSwitchHook', switch_epoch=1, switch_pipeline=[Jitter(offset=50)])
    loader = toy_loader(sizes=(24,), num_workers=1, persistent_workers=True)
    config = job(EPOCHS, loader, default_scope='mmdet', custom_hooks=[])

    def switched(work_dir, config):
        found = []
        look = On(before_train_iter=lambda _, batch_idx, data_batch: found.append(data_batch))
        outcome = train(0, work_dir, config, [look, dict(switch)])
        return outcome.state, [bool(batch['inputs'][0].mean() > 25) for batch in found]

    state, flags = switched(tmp_path, config)
    assert flags == [False] * 12 + [True] * 24
    resumed = resuming(config, tmp_path / f'iter_{step}.pth')
    assert switched(tmp_path / 'again', resumed) == (state, flags[step:])


@pytest.mark.slow
@pytest.mark.stack
def test_detector_with_a_random_batch_resize(tmp_path):
    config = detector_config(
        runner_type='ResilientRunner', default_hooks=dict(checkpoint=EVERY_STEP)
    )
    config['train_cfg'] = dict(by_epoch=True, max_epochs=1)
    resize = dict(type='BatchSyncRandomResize', random_size_range=(64, 256), interval=3)
    config['model']['data_preprocessor']['batch_augments'] = [resize]

    def weights(work_dir, config):
        return build(work_dir, config).train().state_dict()

    whole = weights(tmp_path, config)
    rest = weights(tmp_path / 'again', resuming(config, tmp_path / 'iter_7.pth'))
    torch.testing.assert_close(rest, whole, rtol=0, atol=0)


def test_checkpoint_that_a_hook_saves_before_a_step(tmp_path):
    def save(runner, **_):
        if runner.iter in (5, 12):
            runner.save_checkpoint(str(tmp_path), f'{runner.iter}.pth', by_epoch=False)

    config = job(EPOCHS, default_hooks=dict(checkpoint=None))
    whole = train(0, tmp_path, config, [On(before_train_iter=save)])
    for step in (5, 12):
        rest = train(0, tmp_path / 'again', resuming(config, tmp_path / f'{step}.pth'))
        assert rest.state == whole.state and rest.batches == whole.batches[step:]
    assert 'not exact' not in log_text(tmp_path / 'again')


def saving_on_rank_0(rank, work_dir):
    def save(runner, **_):
        if rank == 0 and runner.iter == 2:
            runner.save_checkpoint(str(work_dir), 'alone.pth', by_epoch=False)

    rank_state.PATIENCE = 0.5
    config = job(STEPS, default_hooks=dict(checkpoint=None))
    whole = train(rank, work_dir, config, [On(100, after_train_iter=save)])
    rest = train(rank, work_dir / 'again', resuming(config, work_dir / 'alone.pth'))
    return rest.batches == whole.batches[3:]


def test_saving_on_one_rank_hangs_nobody(tmp_path):
    assert run_ranks(saving_on_rank_0, 2, tmp_path) == [True, True]
    assert 'call it on every rank' in log_text(tmp_path)


def test_runner_and_loader_made_in_python(tmp_path):
    from mmext import ResilientRunner

    def runner(name):
        dataset = Numbered(24)
        loader = DataLoader(
            dataset, 2, sampler=DistributedSampler(dataset, 1, 0), collate_fn=pseudo_collate
        )
        return ResilientRunner(
            ToyNet(),
            str(tmp_path / name),
            loader,
            train_cfg=dict(by_epoch=True, max_epochs=2),
            optim_wrapper=dict(optimizer=dict(type='AdamW')),
            default_hooks=dict(checkpoint=dict(EVERY_STEP)),
            randomness=dict(seed=None),
            experiment_name=f'{tmp_path.name}_{name}',
            resilience=dict(hooks=False),
        )

    whole = runner('whole').train().state_dict()
    again = runner('again')
    again.resume(str(tmp_path / 'whole/iter_15.pth'))
    torch.testing.assert_close(again.train().state_dict(), whole, rtol=0, atol=0)


@pytest.mark.parametrize('loop', LOOPS)
def test_changed_dataset_is_not_called_exact(tmp_path, loop):
    config = job(LOOPS[loop], randomness=dict(seed=1))
    train(0, tmp_path, config)
    config = resuming(
        config | dict(train_dataloader=toy_loader(sizes=(10, 18))), tmp_path / 'iter_7.pth'
    )
    train(0, tmp_path / 'again', config)
    assert 'not exact, and samples may be repeated or skipped: the sampler no' in log_text(
        tmp_path / 'again'
    )


def test_gradients_that_are_not_brought_back_are_still_warned_of(tmp_path):
    train(0, tmp_path, job(EPOCHS, param_scheduler=None))
    other_loop = job(STEPS, param_scheduler=None)
    train(0, tmp_path / 'again', resuming(other_loop, tmp_path / 'iter_7.pth'))
    log = log_text(tmp_path / 'again')
    assert 'some iterations is lost' in log and 'accumulated gradients' not in log


def test_position_of_a_later_format_is_refused(tmp_path):
    train(0, tmp_path, job(STEPS))
    checkpoint = torch.load(tmp_path / 'iter_3.pth', weights_only=False)
    torch.save(checkpoint | dict(mmext=dict(format=2)), tmp_path / 'later.pth')
    with pytest.raises(ValueError, match=r'position is in format 2.*upgrade mmext'):
        train(0, tmp_path, resuming(job(STEPS), tmp_path / 'later.pth'))


def test_position_loads_without_mmext(tmp_path):
    train(0, tmp_path, job(STEPS))
    torch.save(torch.load(tmp_path / 'iter_3.pth', weights_only=False)['mmext'], tmp_path / 'own')
    position = torch.load(tmp_path / 'own', weights_only=True)['position']
    assert position['legs'] == [dict(world_size=1, batch_size=2, machines=1, steps=3)]


def test_load_from_starts_at_the_beginning(tmp_path):
    config = job(EPOCHS, randomness=dict(seed=1))
    whole = train(0, tmp_path, config)
    tuned = train(0, tmp_path / 'again', config | dict(load_from=str(tmp_path / 'iter_7.pth')))
    assert tuned.batches == whole.batches and 'Resumed' not in log_text(tmp_path / 'again')
