"""A real detector on photographs, some of which cannot be loaded."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from mmext.core.errors import DeliberateError
from mmext.engine.runner_options import Resilience
from tests.support.coco import write_album
from tests.support.detectors import detector_config, recorder
from tests.support.ranks import run_ranks
from tests.support.runs import On, build, findings, log_text

from .jobs import EPOCHS, both_loops, outcomes, report, resuming, state_of


def album_job(dataset, loop=EPOCHS, workers=0, **resilience):
    loader = dict(
        batch_size=2,
        num_workers=workers,
        sampler=dict(type='DefaultSampler'),
        batch_sampler=dict(type='AspectRatioBatchSampler'),
        dataset=dataset,
    )
    return detector_config(
        loader=loader,
        runner_type='ResilientRunner',
        resilience=dict(resilience, hooks=False),
        train_cfg=loop,
        log_processor=dict(by_epoch='max_epochs' in loop),
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=8)),
    )


def train(rank, folder, config):
    seen = []
    runner = build(folder, config, [recorder(seen)])
    runner.train()
    return seen, state_of(runner)


@both_loops
@pytest.mark.slow
@pytest.mark.stack
def test_sample_is_replaced_reported_once_and_alike_in_a_resumed_run(tmp_path, loop):
    dataset = write_album(tmp_path / 'album')
    (tmp_path / 'album/3.jpg').write_bytes(b'')
    (tmp_path / 'album/4.jpg').unlink()
    whole = run_ranks(train, 2, tmp_path / 'run', album_job(dataset, loop, 1, max_bad_samples=2))
    batches = whole[0][0] + whole[1][0]
    assert not {3, 4} & {number for batch in batches for number in batch}
    found = {Path(*finding['files']).name: finding for finding in findings(tmp_path / 'run')}
    assert len(findings(tmp_path / 'run')) == 2 and found['3.jpg']['kind'] == 'bad_sample'
    assert 'FileNotFoundError' in found['4.jpg']['message'] and '3.jpg' in found['3.jpg']['details']

    config = resuming(album_job(dataset, loop, 0, max_bad_samples=2), tmp_path / 'run/iter_8.pth')
    rest = run_ranks(train, 2, tmp_path / 'again', config)
    assert rest == [(seen[8:], state) for seen, state in whole]
    assert findings(tmp_path / 'again') == []


@both_loops
@pytest.mark.slow
def test_limit_holds_for_the_whole_job(tmp_path, loop):
    dataset = write_album(tmp_path / 'album')
    config = album_job(dataset, loop, max_bad_samples=1) | dict(randomness=dict(seed=0))
    first, second = run_ranks(train, 2, tmp_path / 'healthy', config)
    broken = [f'{first[0][0][0]}.jpg', f'{second[0][3][0]}.jpg']
    assert broken[0] != broken[1] and findings(tmp_path / 'healthy') == []
    for name in broken:
        (tmp_path / 'album' / name).write_text('<html>')
    error = outcomes(train, tmp_path / 'run', config)[1]
    assert '2 training samples cannot be loaded, more than the 1' in error
    told = report(tmp_path / 'run')
    assert told['status'] == 'failed' and all(f'album/{name}:' in told['error'] for name in broken)


@pytest.mark.parametrize('most', ['1%', '100%', 0])
def test_wrong_data_root_fails_in_the_first_step(tmp_path, most):
    dataset = write_album(tmp_path / 'album') | dict(data_prefix=dict(img='images/'))
    runner = build(tmp_path, album_job(dataset, workers=1, max_bad_samples=most))
    with pytest.raises(
        DeliberateError, match=r'(?s)Check data_root.*images/\d+\.jpg: FileNotFound'
    ):
        runner.train()
    assert runner.iter == 0 and len(findings(tmp_path)) == 1


def test_resumed_run_counts_earlier_samples_unless_they_were_repaired(tmp_path):
    dataset, album = write_album(tmp_path / 'album'), tmp_path / 'album'
    config = album_job(dataset, dict(by_epoch=True, max_epochs=1)) | dict(resume=True)
    (album / '1.jpg').unlink()
    train(0, tmp_path, config)
    config['train_cfg'] = dict(by_epoch=True, max_epochs=2)
    (album / '2.jpg').rename(album / '1.jpg')
    assert len(train(0, tmp_path, config)[0]) == 12
    told = (f for f in report(tmp_path)['findings'] if f['kind'] == 'bad_sample')
    assert [Path(*f['files']).name for f in told] == ['1.jpg', '2.jpg']

    config['train_cfg'] = dict(by_epoch=True, max_epochs=3)
    (album / '5.jpg').unlink()
    with pytest.raises(DeliberateError, match=r'(?s)2 training samples.*2\.jpg.*5\.jpg'):
        train(0, tmp_path, config)


def test_stand_in_has_the_same_source_and_orientation(tmp_path):
    sources = [write_album(tmp_path / name, 6) for name in ('a', 'b')]
    for name in ('a/0.jpg', 'b/1.jpg'):
        (tmp_path / name).unlink()
    seen = Counter()

    def look(runner, data_batch, **_):
        seen.update((Path(s.img_path).parent.name, s.ori_shape) for s in data_batch['data_samples'])

    dataset = dict(type='ConcatDataset', datasets=sources)
    config = album_job(dataset, EPOCHS | dict(max_epochs=5), max_bad_samples=2)
    build(tmp_path, config, [On(before_train_iter=look)]).train()
    assert seen == {
        ('a', (48, 32)): 10,
        ('a', (32, 48)): 20,
        ('b', (48, 32)): 10,
        ('b', (32, 48)): 20,
    }


def test_sampler_that_gives_numpy_indices(tmp_path):
    config = album_job(write_album(tmp_path / 'album', 6), dict(by_epoch=True, max_epochs=1))
    runner = build(tmp_path, config)
    runner.train_dataloader.batch_sampler.sampler = np.arange(6)
    (tmp_path / 'album/1.jpg').unlink()
    runner.train()
    assert [Path(*finding['files']).name for finding in findings(tmp_path)] == ['1.jpg']


def test_mosaic_blames_the_file_that_failed(tmp_path):
    inner = write_album(tmp_path / 'album', 12)
    steps = [dict(type='Mosaic', img_scale=(32, 32)), inner['pipeline'].pop()]
    (tmp_path / 'album/7.jpg').write_bytes(b'')
    train(0, tmp_path, album_job(dict(type='MultiImageMixDataset', dataset=inner, pipeline=steps)))
    assert [Path(*finding['files']).name for finding in findings(tmp_path)] == ['7.jpg']


def with_scores(config, dataset):
    labels = f'{dataset["data_root"]}/labels.json'
    loader = dict(num_workers=1, sampler=dict(type='DefaultSampler', shuffle=False))
    for mode in ('val', 'test'):
        config[f'{mode}_dataloader'] = dict(loader, dataset=dataset | dict(test_mode=True))
        config |= {f'{mode}_cfg': {}, f'{mode}_evaluator': dict(type='CocoMetric', ann_file=labels)}
    config['train_cfg'] = config['train_cfg'] | dict(val_interval=1)
    return config


def run(rank, folder, config, mode):
    getattr(build(folder, config), mode)()


@pytest.mark.parametrize(
    ('mode', 'loop'),
    [
        ('train', EPOCHS),
        ('train', dict(by_epoch=False, max_iters=2)),
        ('val', EPOCHS),
        ('test', EPOCHS),
    ],
)
def test_validation_and_test_name_the_file(tmp_path, mode, loop):
    config = album_job(write_album(tmp_path / 'train', 6), loop)
    config = with_scores(config, write_album(tmp_path / 'scored', 4))
    (tmp_path / 'scored/1.jpg').write_bytes(b'')
    assert 'scored/1.jpg cannot be loaded' in outcomes(run, tmp_path, config, mode)[1]
    assert 'scored/1.jpg cannot be loaded' in report(tmp_path)['error']
    assert 'bbox_mAP' not in log_text(tmp_path)


def leave_unpacked(worker):
    torch.utils.data.get_worker_info().dataset.pipeline.transforms.pop()


def test_users_code_finds_its_own_dataset_and_plain_batches(tmp_path):
    runner = build(tmp_path, album_job(write_album(tmp_path / 'album', 6), workers=1))
    loader, seen = runner.train_dataloader, []
    loader.worker_init_fn = leave_unpacked

    def iterate(runner):
        seen.extend((type(loader.dataset).__name__, next(iter(loader))))
        raise InterruptedError

    runner.register_hook(On(before_train=iterate))
    with pytest.raises(InterruptedError):
        runner.train()
    assert seen[0] == 'CocoDataset' and 'img_path' in seen[1]


@pytest.mark.parametrize(
    ('most', 'size', 'limit'),
    [('1%', 24, 1), ('1%', 118_287, 1182), ('0.7%', 1000, 7), ('0%', 500, 0), (0, 9, 0), (5, 9, 5)],
)
def test_limit(most, size, limit):
    assert Resilience(max_bad_samples=most).bad_sample_limit(size) == limit
