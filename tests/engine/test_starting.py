"""One command serves for every start, and no run destroys another's checkpoints."""

import copy
import os
import re
import runpy
import shutil
import signal
import sys
from pathlib import Path

import mmdet
import pytest
import torch
from mmengine.config import Config
from mmengine.hooks import CheckpointHook
from mmengine.registry import HOOKS, RUNNERS

from mmext import JobStopped
from mmext.cli import main
from mmext.engine.runner_options import StartRequest
from tests.support.families import family_job
from tests.support.faults import fault, with_faults
from tests.support.ranks import run_ranks, started, wait_until
from tests.support.runs import On, build, log_text
from tests.support.toy import toy_loader

from .jobs import (
    EPOCHS,
    edited,
    job,
    outcomes,
    report,
    resuming,
    saving,
    stopped_after,
    train,
    with_validation,
)

RESUME = dict(resume=True)
JOB = saving(job(EPOCHS, randomness=dict(seed=1)), interval=1)


def contents(folder, pattern='*.pth'):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


def first_weights(work_dir, config):
    """The first layer's, when the run begins, and the step at which it does."""
    seen = []
    look = On(before_train=lambda r: seen.append((r.model.layers[0].weight.tolist(), r.iter)))
    train(0, work_dir, config, [look])
    return seen[0]


def weights_in(path):
    return torch.load(path, weights_only=False)['state_dict']['layers.0.weight'].tolist()


@pytest.mark.parametrize('has_out_dir', [False, True])
def test_fresh_start_sets_the_earlier_run_aside_and_says_how_to_go_on_with_it(
    tmp_path, has_out_dir
):
    options = dict(interval=1, max_keep_ckpts=1, save_best='toy/loss', rule='less')
    config = saving(
        with_validation(JOB, 1), out_dir=has_out_dir and str(tmp_path / 'big'), **options
    )
    work, folder = tmp_path / 'run', tmp_path / ('big/run' if has_out_dir else 'run')
    stopped_after(17, work, config)
    (folder / 'mine.pth').write_text('not a checkpoint of any run')
    theirs, (run,) = (
        contents(folder, '[!m]*.pth'),
        (log.parent.name for log in work.glob('*/*.log')),
    )
    assert len(theirs) == 3

    train(0, work, config | dict(randomness=dict(seed=2)))
    assert contents(folder / run / 'checkpoints') == theirs and (folder / 'mine.pth').exists()
    second = contents(folder, '[!m]*.pth')
    (path,) = re.findall(r'give --resume (\S+)', log_text(work))
    Config(config).dump(tmp_path / 'job.py')
    assert main(['train', str(tmp_path / 'job.py'), '--work-dir', str(work), '--resume', path]) == 0
    train(0, tmp_path / 'whole', saving(config, interval=1))
    assert weights_in(folder / 'epoch_3.pth') == weights_in(tmp_path / 'whole/epoch_3.pth')
    assert second in map(contents, folder.glob('*/checkpoints'))


def test_fine_tuning_in_place_keeps_its_source(tmp_path):
    train(0, tmp_path, JOB)
    before, source = contents(tmp_path), tmp_path / 'epoch_3.pth'
    config, weights = JOB | dict(load_from=str(source)), weights_in(source)
    with pytest.raises(RuntimeError, match='broken'):  # Before it has saved anything.
        train(0, tmp_path, with_faults(config, fault('fail', 2)))
    assert first_weights(tmp_path, config) == (weights, 0) and weights_in(source) != weights
    assert before in map(contents, tmp_path.glob('*/checkpoints'))
    kept = re.findall(r'set load_from to (\S+)', log_text(tmp_path))[-1]
    assert weights_in(kept) == weights


def test_going_back_to_an_earlier_checkpoint_keeps_the_later_ones(tmp_path):
    train(0, tmp_path, JOB)
    before = contents(tmp_path)
    config = resuming(edited(JOB, {'optim_wrapper.optimizer.lr': 0.02}), tmp_path / 'epoch_2.pth')
    stopped_after(30, tmp_path, config)
    (aside,) = tmp_path.glob('*/checkpoints')
    assert contents(aside) == {name: before[name] for name in ('epoch_2.pth', 'epoch_3.pth')}
    assert sorted(contents(tmp_path)) == ['epoch_1.pth', 'epoch_2.pth', 'step_30.pth']
    assert len(train(0, tmp_path, config).batches) == 6


def test_runs_that_start_within_a_second_have_folders_of_their_own(tmp_path):
    folders = [build(tmp_path, JOB).log_dir for _ in range(4)]
    assert folders == sorted(set(folders))


def test_start_that_fails_leaves_the_folder_as_it_was(tmp_path):
    stopped_after(17, tmp_path, JOB)
    with pytest.raises(FileNotFoundError):
        train(0, tmp_path, JOB | dict(load_from=str(tmp_path / 'absent.pth')))
    assert len(train(0, tmp_path, JOB | RESUME).batches) == 36 - 17


def pausing(flag):
    config = JOB | dict(train_dataloader=toy_loader(num_workers=1, persistent_workers=True))
    return with_faults(config, fault('wait', 14, seconds=60, flag=str(flag)))


@pytest.mark.parametrize('shares', ['work_dir', 'out_dir'])
def test_second_job_is_refused_until_the_first_is_dead(tmp_path, shares):
    hook = dict(interval=1, out_dir=str(tmp_path / 'big') if shares == 'out_dir' else None)
    first, config = tmp_path / 'a/run', saving(JOB, **hook)
    second = first if shares == 'work_dir' else tmp_path / 'b/run'
    with started(train, 1, first, saving(pausing(tmp_path / 'flag'), **hook)) as running:
        wait_until((tmp_path / 'flag').exists)
        for error in outcomes(train, second, config | RESUME):
            assert 'another job is training in' in error
        assert report(first)['status'] == 'running' and len(list(first.glob('*.py'))) == 1
        # Its worker lives on for a while, and must not hold the lock.
        os.kill(running.processes[0].pid, signal.SIGKILL)
        assert len(train(0, second, config | RESUME).batches) == 24


def test_testing_beside_a_job_is_not_refused(tmp_path):
    config = with_validation(JOB, 9)
    scores = []
    score = On(before_train_epoch=lambda runner: scores.append(build(tmp_path, config).val()))
    train(0, tmp_path, config, [score])
    assert len(scores) == 3


@pytest.fixture(scope='module')
def earlier(tmp_path_factory):
    """The folder of another job, with its weights also as mmdet publishes them, and alone."""
    folder = tmp_path_factory.mktemp('earlier')
    train(0, folder, JOB | dict(randomness=dict(seed=7), custom_hooks=[]))
    content = torch.load(folder / 'epoch_1.pth', weights_only=False)
    torch.save({key: content[key] for key in ('meta', 'state_dict', 'message_hub')}, folder / 'zoo')
    torch.save(content['state_dict'], folder / 'bare')
    content['meta']['dataset_meta']['classes'] = 'x', 'y', 'z'
    torch.save(content, folder / 'other classes')
    content = torch.load(folder / 'epoch_1.pth', weights_only=False)
    content['meta']['mmext_settings']['values']['train_dataloader.dataset.ann_file'] = "'a.json'"
    torch.save(content, folder / 'other labels')
    return folder


@pytest.mark.parametrize('name', ['zoo', 'bare', 'epoch_3.pth', 'other classes', 'other labels'])
def test_resume_in_the_config_begins_with_pretrained_weights(tmp_path, earlier, name):
    config = resuming(JOB, earlier / name) | dict(custom_hooks=[])
    weights = weights_in(earlier / (name if name.endswith('pth') else 'epoch_1.pth'))
    assert first_weights(tmp_path / 'whole', config) == (weights, 0)
    stopped_after(5, tmp_path / 'run', config)
    assert len(train(0, tmp_path / 'run', config).batches) == 31
    assert weights_in(tmp_path / 'run/epoch_3.pth') == weights_in(tmp_path / 'whole/epoch_3.pth')


def test_resume_in_the_config_takes_a_checkpoint_of_this_job_only_once(tmp_path, earlier):
    config = resuming(JOB, earlier / 'epoch_1.pth')
    stopped_after(20, tmp_path, config)
    assert 'epoch_1.pth, after step 12' in log_text(tmp_path)
    assert len(train(0, tmp_path, config).batches) == 16


def test_score_is_of_the_given_weights_whatever_resume_says(tmp_path, earlier):
    train(0, tmp_path, JOB)
    config = with_validation(resuming(JOB, earlier / 'epoch_2.pth'), 1) | dict(custom_hooks=[])
    runner = build(tmp_path, config)
    runner.val()
    assert runner.model.layers[0].weight.tolist() == weights_in(earlier / 'epoch_2.pth')


def with_mmdets_tool(rank, *words):
    sys.argv = ['train.py', *map(str, words)]
    runpy.run_path(str(Path(mmdet.__file__).parent / '.mim/tools/train.py'), run_name='__main__')


def with_our_tool(rank, *words):
    assert main(['train', *map(str, words)]) == 0


@pytest.mark.parametrize('tool', [with_mmdets_tool, with_our_tool])
@pytest.mark.parametrize('given', ['in the file', 'as an option'])
def test_resume_flag_at_every_start(tmp_path, earlier, tool, given):
    """The config lies in the work folder, and names a checkpoint that could be resumed."""
    source, file = earlier / 'epoch_1.pth', tmp_path / 'job.py'
    config = with_faults(JOB, fault('fail', 14)) | dict(work_dir=str(tmp_path))
    Config(config | (dict(load_from=str(source)) if given == 'in the file' else {})).dump(file)
    options = [
        '--cfg-options',
        'log_level=INFO' if given == 'in the file' else f'load_from={source}',
    ]
    text = file.read_text()
    assert 'broken' in outcomes(tool, file, '--resume', *options, ranks=1)[0]
    assert f'Load checkpoint from {source}' in log_text(tmp_path)
    assert 'Resumed' not in log_text(tmp_path) and file.read_text() == text
    run_ranks(tool, 1, file, '--resume', *options, 'custom_hooks=[]')
    assert f'{tmp_path}/step_14.pth, after step 14' in log_text(tmp_path)


@pytest.mark.parametrize('tool', [with_mmdets_tool, with_our_tool])
def test_resume_flag_with_a_file_resumes_that_file(tmp_path, earlier, tool):
    Config(JOB | dict(work_dir=str(tmp_path))).dump(tmp_path / 'job.py')
    run_ranks(tool, 1, tmp_path / 'job.py', '--resume', earlier / 'other labels')
    assert 'other labels, after step 12' in log_text(tmp_path)


def test_requeued_job_resumes_on_a_new_machine(tmp_path, earlier, monkeypatch):
    config = saving(JOB, interval=1, out_dir=str(tmp_path / 'shared'))
    config |= dict(load_from=str(earlier / 'zoo'))
    monkeypatch.setenv('SLURM_JOB_ID', '7')
    stopped_after(17, tmp_path / 'node 1/run', config)
    monkeypatch.setenv('SLURM_RESTART_COUNT', '1')
    assert len(train(0, tmp_path / 'node 2/run', config).batches) == 19
    monkeypatch.setenv('SLURM_JOB_ID', '8')  # It was requeued before it had saved.
    assert len(train(0, tmp_path / 'node 3/run', config).batches) == 36
    assert len(list(tmp_path.glob('shared/run/*/checkpoints/epoch_3.pth'))) == 1


@pytest.mark.parametrize('places', [(None, 'a'), ('a', 'b'), ('a', None)])
def test_out_dir_that_was_edited(tmp_path, places):
    before, after = (saving(JOB, interval=1, out_dir=p and str(tmp_path / p)) for p in places)
    stopped_after(17, tmp_path / 'run', before)
    assert len(train(0, tmp_path / 'run', after | RESUME).batches) == 19


def test_out_dir_that_was_left_out_once(tmp_path):
    work, config = tmp_path / 'run', saving(JOB, interval=1, out_dir=str(tmp_path / 'big')) | RESUME
    stopped_after(14, work, config)
    stopped_after(30, work, JOB | RESUME)
    older = contents(tmp_path / 'big/run')
    with pytest.raises(RuntimeError, match='broken'):  # Before it has saved anything.
        train(0, work, with_faults(config, fault('fail', 30)))
    assert len(train(0, work, config).batches) == 6
    assert contents(tmp_path, 'big/run/*/checkpoints/*') == older


@pytest.mark.parametrize('source', ['run/epoch_1.pth', 'other/epoch_1.pth'])
def test_moved_project_does_not_go_back_to_its_source(tmp_path, monkeypatch, source):
    train(0, (tmp_path / 'old' / source).parent, edited(JOB, {'train_cfg.max_epochs': 1}))
    monkeypatch.chdir(tmp_path / 'old')
    config = resuming(saving(JOB, interval=1, max_keep_ckpts=1), source)
    stopped_after(30, 'run', config)
    monkeypatch.chdir((tmp_path / 'old').rename(tmp_path / 'new'))
    assert len(train(0, 'run', config).batches) == 6


def test_scoring_a_checkpoint_leaves_the_trainings_copy_of_the_config(tmp_path):
    work, file = tmp_path / 'run', tmp_path / 'job.py'
    Config(with_validation(JOB, 9) | RESUME | dict(work_dir=str(work))).dump(file)
    assert main(['train', str(file), '--cfg-options', 'train_cfg.max_epochs=2']) == 0
    assert main(['train', str(file)]) == 0
    scoring = Config.fromfile(file)
    scoring.load_from = str(work / 'epoch_1.pth')
    RUNNERS.build(scoring).val()
    dumped = Config.fromfile(work / 'job.py')
    assert dumped.get('load_from') is None and dumped.train_cfg.max_epochs == 3


def test_resume_flag_takes_the_newest_whatever_the_config_names(tmp_path):
    stopped_after(30, tmp_path, JOB)
    Config(resuming(JOB, tmp_path / 'epoch_1.pth')).dump(file := tmp_path / 'job.py')
    run_ranks(with_our_tool, 1, file, '--work-dir', tmp_path, '--resume')
    assert 'step_30.pth, after step 30' in log_text(tmp_path)


def test_going_back_that_is_stopped_at_once_moves_nothing(tmp_path):
    train(0, tmp_path, JOB)
    before, stop = contents(tmp_path), fault('signal_rank', 12, at='before_train', name='SIGTERM')
    with pytest.raises(JobStopped):
        train(0, tmp_path, with_faults(resuming(JOB, tmp_path / 'epoch_1.pth'), stop))
    assert contents(tmp_path) == before and train(0, tmp_path, JOB | RESUME).batches == []


@pytest.mark.parametrize(
    ('load_from', 'words', 'expected'),
    [
        (None, '', StartRequest(True, None)),
        ('own.pth', '--resume', StartRequest(True, 'own.pth')),
        (
            None,
            '--resume --cfg-option load_from=given.pth',
            StartRequest(False, 'given.pth', 'auto'),
        ),
    ],
)
def test_what_a_script_has_set_is_not_taken_for_mmdets_flag(tmp_path, load_from, words, expected):
    (file := tmp_path / 'job.py').write_text("load_from = 'coco.pth'")
    assert StartRequest.recovered(True, load_from, str(file), words.split()) == expected


@pytest.mark.parametrize('method', ['resume', 'load_checkpoint'])
def test_weights_that_a_script_has_loaded_are_not_initialised_again(tmp_path, method):
    config = saving(family_job('atss', 1, resilience=dict(hooks=False)), by_epoch=False)
    trained, seen = build(tmp_path, config).train().state_dict(), []
    look = On(before_train=lambda runner: seen.append(copy.deepcopy(runner.model.state_dict())))
    runner = build(tmp_path / 'next', edited(config, {'train_cfg.max_iters': 2}), [look])
    getattr(runner, method)(str(tmp_path / 'iter_1.pth'))
    runner.train()
    torch.testing.assert_close(seen[0], trained, rtol=0, atol=0)


def test_script_scores_the_averaged_weights_after_a_resume_too(tmp_path):
    stopped_after(17, tmp_path, JOB)
    (runner := build(tmp_path, JOB | RESUME)).train()
    runner.load_checkpoint(str(tmp_path / 'epoch_3.pth'))
    assert runner.model.layers[0].weight.tolist() == weights_in(tmp_path / 'epoch_3.pth')


def test_init_cfg_that_names_a_checkpoint_of_the_folder_is_refused(tmp_path):
    config = saving(family_job('atss', 1, resilience=dict(hooks=False)), by_epoch=False)
    build(tmp_path, config).train()
    source = dict(type='Pretrained', checkpoint=str(tmp_path / 'iter_1.pth'), prefix='backbone.')
    with pytest.raises(ValueError, match=r'backbone\.init_cfg\.checkpoint=.* copy it elsewhere'):
        build(tmp_path, edited(config, {'model.backbone.init_cfg': source})).train()
    source['checkpoint'] = str(shutil.copy(tmp_path / 'iter_1.pth', tmp_path / 'start.pth'))
    assert build(tmp_path, edited(config, {'model.backbone.init_cfg': source})).train()


@HOOKS.register_module(force=True)
class OwnCheckpointHook(CheckpointHook):
    def before_train(self, runner):
        super().before_train(runner)
        Path(runner.work_dir, 'called').write_text(self.out_dir)


def test_users_own_checkpoint_hook_and_names(tmp_path):
    hook = dict(
        type='OwnCheckpointHook', interval=1, filename_tmpl='model-{:03}.pt', max_keep_ckpts=2
    )
    config = JOB | dict(default_hooks=dict(checkpoint=hook))
    train(0, tmp_path, config)
    before = contents(tmp_path, '*.pt')
    train(0, tmp_path, config)
    assert (tmp_path / 'called').read_text() == str(tmp_path)
    assert sorted(before) == ['model-002.pt', 'model-003.pt']
    assert contents(tmp_path, '*/checkpoints/*') == before


def test_lower_max_keep_ckpts_takes_effect(tmp_path):
    stopped_after(26, tmp_path, saving(JOB, interval=1, max_keep_ckpts=3))
    train(0, tmp_path, saving(JOB, interval=1, max_keep_ckpts=1) | RESUME)
    assert sorted(contents(tmp_path, 'epoch*')) == ['epoch_3.pth']
