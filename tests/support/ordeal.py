"""Takes one of the zoo's jobs through every fault, with the commands that a user types."""

import json
import math
import os
import shutil
import sys
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from mmext.compat.safe_loading import read_checkpoint
from mmext.core.nested import dicts_in
from mmext.monitor.records.record_files import read
from mmext.monitor.records.run_records import RunRecords

from .faults import fault, in_step, with_faults
from .forked import forked
from .ranks import command
from .zoo import zoo_job

EPOCHS, EPOCH = 8, 8  # The second is its steps.
NAN, JOLT = 5, 34  # Steps.
FAULTS = (
    'storage',
    'log',
    'NaN',
    'memory',
    'validation',
    'divergence',
    'error',
    'hang',
    'fewer ranks',
    'record',
)


@HOOKS.register_module(force=True)
class CountImages(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch):
        samples = data_batch['data_samples']
        with Path(runner.work_dir, 'images').open('a') as file:
            print(
                runner.iter,
                len(samples['sup'] if isinstance(samples, dict) else samples),
                file=file,
            )


def _train(folder, config, ranks, statuses=(0,)):
    """Returns the run's records, and its exit status."""
    folder.mkdir(exist_ok=True)
    Config(config).dump(file := folder.with_suffix('.py'))
    words = '-m', 'mmext', 'train', file, '--work-dir', folder, '--resume'
    words += '--nproc', ranks, '--max-restarts', 6
    # CUDA bears no fork.
    with command(sys.executable, *words) if torch.cuda.is_available() else forked(*words) as job:
        output = job.communicate(timeout=900)[0]
    assert job.returncode in statuses, output[-6000:]
    return RunRecords.load(folder), job.returncode


def _weights(folder):
    checkpoint = read_checkpoint((folder / 'last_checkpoint').read_text(), is_own=True)
    return {
        name: tensor
        for name, tensor in checkpoint['state_dict'].items()
        if tensor.is_floating_point()
    }


def _images(folder):
    """By step, those of all ranks."""
    counts = {}
    for line in (folder / 'images').read_text().splitlines():
        step, images = map(int, line.split())
        counts.setdefault(step, []).append(images)
    return counts


def _first_time(records, key):
    """By step, before any rollback."""
    found = [
        record for part in (records.curve, *records.undone) for record in part if key in record
    ]
    return {record['step']: record[key] for record in sorted(found, key=lambda r: -r['time'])}


def _logged(records, key):
    lines = map(json.loads, (records.log_dir / 'vis_data/scalars.json').read_text().splitlines())
    return [(line['step'], line[key]) for line in lines if key in line]


def through_every_fault(name, folder, ranks=2):
    """For each of FAULTS, whether the job has come through it as the docs say."""
    config = zoo_job(name, folder, 4 * EPOCH, EPOCHS, ranks)
    config['custom_imports']['imports'] += ['tests.support.ordeal']
    config['default_hooks']['checkpoint']['max_keep_ckpts'] = 2
    for part in dicts_in(config['train_dataloader']):
        if 'data_root' in part:
            part['pipeline'] = [
                dict(type='ShakyDisk', until=str(folder / 'until')),
                *part['pipeline'],
            ]
    # These two change the weights, so the job to compare with has them too.
    last = ranks - 1
    config = with_faults(
        config,
        in_step('with_nan', NAN, ranks=[last]),
        in_step('with_rate', JOLT, rate=100),
        dict(type='CountImages'),
    )
    plain, _ = _train(folder / 'plain', config, ranks)
    lost = sum(run.last['step'] < NAN for run in plain.attempts)  # On a real GPU, to the NaN.
    hit, status = _train(
        folder / 'hit',
        with_faults(
            config,
            fault('outage', 9, restart=lost, until=str(folder / 'until'), seconds=2),
            in_step('fill_log_disk', 11, ranks=[0]) | dict(priority='LOWEST'),
            in_step('out_of_memory_once', 13, ranks=[last]),
            fault('fail', 2 * EPOCH, at='after_val_iter', rank=last, restart=lost),
            fault('fail', 19, rank=last, restart=lost),
            fault('wait', 22, rank=last, restart=lost + 1, seconds=900),
            dict(type='HangWatchdogHook', timeout=float(os.environ.get('HANG_SECONDS', 15))),
        ),
        ranks,
        statuses=(0, 3),
    )
    return _judged(config, folder, plain, hit, lost, status) | {
        'fewer ranks': _on_one_rank(config, folder, plain, ranks)
    }


def _judged(config, folder, plain, hit, lost, status):
    found = {}
    for finding in hit.findings:
        found.setdefault(finding['kind'], []).append(finding)
    ours, theirs = _weights(folder / 'hit'), _weights(folder / 'plain')
    is_finite = all(tensor.isfinite().all() for tensor in ours.values())
    losses = {record['step']: record['loss'] for record in hit.curve if 'loss' in record}
    first, expected = _first_time(hit, 'loss'), _first_time(plain, 'loss')
    # A restart empties the cache of mmdet's mosaic, and a real GPU adds in another order each time.
    is_real_gpu = torch.cuda.is_available() and 'SIMULATED_GPUS' not in os.environ
    may_differ = is_real_gpu or 'CachedMosaic' in str(config['train_dataloader'])
    is_same = is_finite and (may_differ or all(map(torch.equal, ours.values(), theirs.values())))
    is_same_so_far = is_real_gpu or all(first.get(step) == expected.get(step) for step in range(20))
    starts = [run.loop['step'] for run in hit.attempts[lost:]]
    before, after = (
        max(losses.get(step, math.inf) for step in steps)
        for steps in (range(24, 33), range(56, 65))
    )
    logged = [step for step, _ in _logged(hit, 'lr')]
    failed = [finding['step'] for finding in found.get('validation_failed', ())]
    is_repeated = any(finding['back_to'] <= 2 * EPOCH for finding in found.get('diverged', ()))
    scored = {record['step'] for record in hit.curve if 'scores' in record}
    return {
        'storage': 'storage_outage' in found and 'bad_sample' not in found and is_same_so_far,
        'log': 'cannot write'
        in hit.attempts[lost]
        .folder.parent.joinpath(f'{hit.attempts[lost].folder.parent.name}.log')
        .read_text(),
        'NaN': NAN in [f['step'] for f in found.get('non_finite', ())]
        and NAN not in losses
        and NAN + 1 in losses,
        'memory': 'oom_recovered' in found and is_same_so_far,
        'validation': failed == [2 * EPOCH]
        and status == (0 if is_repeated else 3)
        and [r['step'] for r in read(hit.attempts[lost].folder, 'curve')[0] if 'scores' in r]
        == [EPOCH]
        and EPOCHS * EPOCH in scored,
        'divergence': len(found.get('diverged', ())) == 1
        and is_finite
        and before / 100 < after < max(2 * before, 2),
        'error': starts[1:2] == [19] and is_same,
        'hang': 'hang' in found and starts[2:3] == [22] and is_same,
        'record': logged == sorted(set(logged))
        and len(logged) >= EPOCHS * EPOCH - 2
        and hit.goodput()['kept'] > 0,
    }


def _on_one_rank(config, folder, plain, ranks):
    """The last epoch again."""
    shutil.copytree(folder / 'plain', half := folder / 'half')
    (half / 'images').unlink()
    newest = Path((half / 'last_checkpoint').read_text()).name
    (half / newest).unlink()
    (half / 'last_checkpoint').unlink()
    records, _ = _train(half, config, 1)
    images, expected = _images(half), _images(folder / 'plain')
    has_images = images and all(
        sum(own) == sum(expected[step][-ranks:]) for step, own in images.items()
    )
    rates, expected_rates = (_logged(run, 'lr')[-EPOCH:] for run in (records, plain))
    return bool(has_images) and max(images) == max(expected) and rates == expected_rates
