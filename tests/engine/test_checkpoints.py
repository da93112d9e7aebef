"""A checkpoint is whole or absent, and --resume finds the newest one that is whole."""

import shutil
import time
from pathlib import Path

import pytest
import torch
from mmengine.config import Config

from mmext.cli import main
from mmext.engine.checkpoint.choosing import choose, damage
from tests.support.faults import fault, with_faults
from tests.support.ranks import run_ranks
from tests.support.runs import On, findings, log_text

from .jobs import (
    EPOCHS,
    STEPS,
    both_loops,
    job,
    outcomes,
    report,
    resuming,
    saving,
    states,
    train,
    with_validation,
)

SEED = dict(randomness=dict(seed=1))
RESUME = dict(resume=True)


def names(folder):
    return sorted(path.name for path in folder.iterdir() if 'pth' in path.name)


def keeping_one(loop):
    """It saves after steps 6, 12 and 18."""
    by_epoch = 'max_epochs' in loop
    options = dict(by_epoch=by_epoch, interval=1 if by_epoch else 6, max_keep_ckpts=1)
    return saving(job(loop, **SEED), **options), 'epoch_1.pth' if by_epoch else 'iter_6.pth'


def check_resume(tmp_path, config, steps):
    rest = run_ranks(train, 2, tmp_path / 'run', config | RESUME)
    whole = run_ranks(train, 2, tmp_path / 'whole', config)
    assert rest[0].batches == whole[0].batches[steps:] and states(rest) == states(whole)
    assert names(tmp_path / 'run') == names(tmp_path / 'whole')


@both_loops
def test_kill_within_a_save(tmp_path, loop):
    config, first = keeping_one(loop)
    broken = with_faults(config, fault('die_within_save', 8))
    assert outcomes(train, tmp_path / 'run', broken)[0] is None
    partial, old = names(tmp_path / 'run')
    assert partial.endswith('.partial') and old == first
    assert report(tmp_path / 'run')['status'] == 'killed'
    check_resume(tmp_path, config, steps=6)


@both_loops
def test_full_disk(tmp_path, loop):
    config, first = keeping_one(loop)
    error = outcomes(train, tmp_path / 'run', with_faults(config, fault('fill_disk', 8)))[0]
    assert '.pth could not be written: No space left on device' in error
    assert names(tmp_path / 'run') == [first]
    told = report(tmp_path / 'run')
    assert told['status'] == 'failed' and 'No space left on device' in told['error']
    check_resume(tmp_path, config, steps=6)


def test_kill_while_the_best_checkpoint_is_replaced(tmp_path):
    config = saving(with_validation(job(EPOCHS, **SEED), 1), save_best='toy/loss', rule='less')
    broken = with_faults(config, fault('die_within_save', 24, at='before_val'))
    assert outcomes(train, tmp_path, broken, ranks=1) == [None]
    assert damage(str(tmp_path / 'best_toy_loss_epoch_1.pth')) is None
    assert '.best_toy_loss_epoch_2.pth.partial' in names(tmp_path)


def cut(path):
    path.write_bytes(path.read_bytes()[:-200])


def flip_a_weight(path):
    weights = torch.load(path, weights_only=False)['state_dict']['layers.0.weight']
    content = bytearray(path.read_bytes())
    content[content.index(weights.numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    'spoil',
    [cut, flip_a_weight, lambda path: path.write_bytes(b''), lambda path: path.unlink()],
    ids=['cut', 'flipped', 'empty', 'missing'],
)
def test_damaged_checkpoint_is_passed_over(tmp_path, spoil):
    config = saving(job(STEPS, **SEED), by_epoch=False, interval=9)
    whole = train(0, tmp_path, config)
    spoil(tmp_path / 'iter_20.pth')
    (tmp_path / 'iter_9.pth').touch()  # As a copy of the folder may leave the files' times.
    rest = train(0, tmp_path, config | RESUME)
    assert rest.batches == whole.batches[18:] and rest.state == whole.state
    (finding,) = findings(tmp_path)
    assert finding['files'] == [str(tmp_path / 'iter_20.pth')] and 'iter_18' in finding['message']


@both_loops
def test_ranks_pass_over_a_damaged_checkpoint_together(tmp_path, loop):
    config = saving(job(loop, **SEED), by_epoch=False, interval=5, save_last=False, save_begin=5)
    run_ranks(train, 2, tmp_path / 'run', config)
    for path in tmp_path.glob('run/iter_*.pth'):
        if path.name != 'iter_10.pth':
            cut(path)
    check_resume(tmp_path, config, steps=10)


def test_resume_never_starts_afresh_where_there_were_checkpoints(tmp_path):
    config = saving(job(EPOCHS), interval=3)
    train(0, tmp_path, config | RESUME)
    assert 'has no checkpoint to resume' in log_text(tmp_path)
    flip_a_weight(tmp_path / 'epoch_3.pth')
    with pytest.raises(ValueError, match=r'epoch_3\.pth cannot be resumed: its checksum is wrong'):
        train(0, tmp_path, resuming(config, tmp_path / 'epoch_3.pth'))
    (tmp_path / 'last_checkpoint').unlink()
    with pytest.raises(ValueError, match=r'had checkpoints, but none .*epoch_3\.pth: its checksum'):
        train(0, tmp_path, config | RESUME)
    (tmp_path / 'epoch_3.pth').unlink()
    (tmp_path / 'last_checkpoint').touch()
    with pytest.raises(ValueError, match='they are gone'):
        train(0, tmp_path, config | RESUME)


@pytest.mark.parametrize('pointer', [b'', b'\0' * 40, b'\xff\0\xfe', None])
def test_pointer_that_a_kill_has_spoilt(tmp_path, pointer):
    config = saving(with_validation(job(EPOCHS), 1), interval=1, save_best='toy/loss', rule='less')
    train(0, tmp_path, config)
    (tmp_path / 'last_checkpoint').unlink()
    if pointer is not None:
        (tmp_path / 'last_checkpoint').write_bytes(pointer)
    assert train(0, tmp_path, config | RESUME).batches == []


@pytest.mark.parametrize('carry', [shutil.move, shutil.copytree])
def test_work_folder_that_was_moved_or_copied(tmp_path, carry):
    options = dict(interval=1, max_keep_ckpts=1, save_best='toy/loss', rule='less')
    config = saving(with_validation(job(EPOCHS, **SEED), 1), **options)
    with pytest.raises(RuntimeError, match='broken'):
        train(0, tmp_path / 'old', with_faults(config, fault('fail', 14)))
    before = names(tmp_path / 'old')
    carry(tmp_path / 'old', tmp_path / 'new')
    rest, whole = train(0, tmp_path / 'new', config | RESUME), train(0, tmp_path / 'whole', config)
    assert rest.batches == whole.batches[14:] and rest.state == whole.state
    assert names(tmp_path / 'new') == names(tmp_path / 'whole') != before
    assert carry is shutil.move or names(tmp_path / 'old') == before


def train_slowly(rank, folder, config):
    """Steps 4, 9 and 14 each take longer than the interval."""
    pause = On(before_train_iter=lambda runner, **_: time.sleep(0.7 * (runner.iter % 5 == 3)))
    return train(rank, folder, with_faults(config, fault('fail', 15)), [pause])


@both_loops
@pytest.mark.slow
def test_checkpoints_by_the_clock(tmp_path, loop):
    config = saving(job(loop, **SEED), out_dir=str(tmp_path / 'big disk'), save_last=False)
    timed = config | dict(resilience=dict(checkpoint_minutes=0.01, max_rollbacks=None))
    assert 'broken' in outcomes(train_slowly, tmp_path / 'run', timed)[0]
    *_, newest = saved = sorted(int(name[5:-4]) for name in names(tmp_path / 'big disk/run'))
    assert len(saved) == 2 and newest >= 14
    check_resume(tmp_path, config, steps=newest)


def test_runners_own_checkpoints_go_once_two_newer_ones_are_safe(tmp_path):
    config = saving(job(EPOCHS), interval=1)
    with pytest.raises(SystemExit):
        train(0, tmp_path, with_faults(config, fault('signal_rank', 4, name='SIGTERM')))
    shutil.copy(tmp_path / 'step_5.pth', tmp_path / 'step_500.pth')
    seen = []
    look = On(before_train_epoch=lambda runner: seen.append('step_5.pth' in names(tmp_path)))
    train(0, tmp_path, config | RESUME, [look])
    assert seen == [True, True, False] and 'step_500.pth' in names(tmp_path)


def test_resume_prefers_a_checkpoint_with_the_optimizer(tmp_path):
    config = saving(job(EPOCHS, **SEED), interval=1, save_optimizer=False)
    with pytest.raises(SystemExit):
        train(0, tmp_path, with_faults(config, fault('signal_rank', 4, name='SIGTERM')))
    killed = with_faults(config | RESUME, fault('signal_rank', 14, name='SIGKILL'))
    assert outcomes(train, tmp_path, killed, ranks=1) == [None]
    assert (tmp_path / 'last_checkpoint').read_text().endswith('epoch_1.pth')
    assert train(0, tmp_path, config | RESUME).state == train(0, tmp_path / 'whole', config).state
    train(0, tmp_path / 'whole', config | RESUME)
    assert 'epoch_3.pth has no optimizer' in log_text(tmp_path / 'whole')


def test_no_changed_byte_of_the_archives_index_is_resumed_from(tmp_path):
    path = tmp_path / 'epoch_1.pth'
    torch.save(dict(meta=dict(iter=1), optimizer=torch.arange(9.0)), path)
    whole, refused = path.read_bytes(), 0
    for place in range(whole.index(b'PK\1\2'), len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        if choose(str(path), [], Path, None).path:
            assert torch.load(path)['optimizer'].tolist() == list(range(9))
        else:
            refused += 1
    assert refused > 100


def test_stock_runner_resumes_from_a_stop(tmp_path):
    config = saving(job(STEPS))
    with pytest.raises(SystemExit):
        train(0, tmp_path, with_faults(config, fault('signal_rank', 7, name='SIGTERM')))
    del config['runner_type']
    assert len(train(0, tmp_path, config | RESUME).batches) == 12


def test_resume_with_nothing_to_resume_keeps_the_pretrained_weights(tmp_path):
    train(0, tmp_path / 'pretrained', saving(job(EPOCHS), interval=3))
    config = saving(job(EPOCHS, load_from=str(tmp_path / 'pretrained/epoch_3.pth')), interval=3)
    Config(config).dump(tmp_path / 'job.py')
    words = ['train', str(tmp_path / 'job.py'), '--resume', '--work-dir', str(tmp_path / 'run')]
    (tmp_path / 'run').mkdir()
    torch.save(dict(state_dict={}), tmp_path / 'run/best_epoch_1.pth')
    for source in ('pretrained', 'run'):
        assert main(words) == 0
        assert f'Load checkpoint from {tmp_path / source}/epoch_3.pth' in log_text(tmp_path / 'run')
