"""With out_dir on a real S3 server, a job needs nothing of the machine on which it ran before."""

import io
import json
import os
import re
import shutil
import sys
import time
import uuid
from contextlib import closing

import pytest
import torch
from mmengine.fileio import LocalBackend, register_backend
from mmengine.runner import load_checkpoint

from mmext.compat.object_stores import FsspecBackend
from mmext.engine.checkpoint import remote
from mmext.evaluation.threshold import Threshold
from tests.release.freeze import predict, spots_job
from tests.support.faults import fault, with_faults
from tests.support.ranks import run_ranks, started, wait_until
from tests.support.runs import On, build, findings, log_text
from tests.support.servers import Stall, minio, minio_program, s3_put
from tests.support.toy import ToyNet, toy_loader

from .jobs import (
    EPOCHS,
    STEPS,
    edited,
    job,
    report,
    saving,
    states,
    stopped_after,
    train,
    with_validation,
)

KEY, SECRET = 'tester', 'a secret for tests'
JOB = job(STEPS, randomness=dict(seed=1), resume=True)


@pytest.fixture(scope='module')
def server(tmp_path_factory):
    if not minio_program():
        pytest.skip('needs minio')
    with minio(tmp_path_factory.mktemp('minio'), KEY, SECRET) as port:
        s3_put(port, KEY, SECRET, 'models')
        yield port


def variables(port):
    return dict(
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_ENDPOINT_URL=f'http://127.0.0.1:{port}',
        AWS_EC2_METADATA_DISABLED='true',
    )


class Bucket:
    """The checkpoints' folder for a work folder that is called run."""

    def __init__(self):
        self.out_dir, self.backend = f's3://models/{uuid.uuid4().hex}', FsspecBackend('s3')

    def job(self, config=JOB, **options):
        return saving(config, out_dir=self.out_dir, **dict(by_epoch=False, interval=4) | options)

    def path(self, name):
        return f'{self.out_dir}/run/{name}'

    def names(self):
        return sorted(self.backend.list_dir_or_file(self.path(''), list_dir=False))

    def load(self, name):
        return torch.load(io.BytesIO(self.backend.get(self.path(name))), weights_only=False)


@pytest.fixture
def bucket(server, monkeypatch):
    for name, value in variables(server).items():
        monkeypatch.setenv(name, value)
    return Bucket()


def train_through(rank, port, work_dir, config):
    os.environ.update(variables(port))
    return train(rank, work_dir, config)


@pytest.mark.slow
@pytest.mark.stack
def test_stopped_and_killed_within_uploads_each_time_without_the_local_folder(
    tmp_path, server, bucket
):
    work, config = tmp_path / 'run', bucket.job(max_keep_ckpts=1)
    config['train_dataloader'] = toy_loader(num_workers=1)  # Forked beside the uploads.
    with closing(Stall(server)) as line:
        line.hold('iter_4.pth')
        stop = with_faults(config, fault('signal_rank', 6, rank=1, name='SIGTERM'))
        with started(train_through, 2, line.port, work, stop) as ranks:
            # Training has gone on beside the upload, and the stop waits for it.
            assert line.reached.wait(60)
            wait_until(lambda: 'step_7.pth' in log_text(work))
            time.sleep(0.5)
            assert all(process.is_alive() for process in ranks.processes)
            assert bucket.names() == ['.mmext.lock']
            line.released.set()
            ranks.outcomes()
        assert [process.exitcode for process in ranks.processes] == [143, 143]
        assert report(work)['status'] == 'stopped'
        assert bucket.names() == ['iter_4.pth', 'last_checkpoint', 'step_7.pth']
        shutil.rmtree(work)

        line.hold('iter_12.pth')
        with started(train_through, 2, line.port, work, config):
            assert line.reached.wait(60)
        assert 'step_7.pth, after step 7' in log_text(work)
        # iter_4.pth stays until a later one has proved healthy.
        assert bucket.names()[1:] == ['iter_4.pth', 'iter_8.pth', 'last_checkpoint', 'step_7.pth']
        shutil.rmtree(work)

    rest = run_ranks(train_through, 2, server, work, config)
    whole = run_ranks(train, 2, tmp_path / 'whole', saving(JOB))
    assert states(rest) == states(whole) and rest[1].batches == whole[1].batches[8:]
    assert bucket.names() == ['iter_20.pth', 'last_checkpoint'] and findings(work) == []
    assert list(work.rglob('*.pth')) == []


def test_best_and_published_checkpoints_and_loading_by_address(tmp_path, bucket):
    options = dict(save_best='toy/loss', rule='less', published_keys='state_dict', max_keep_ckpts=1)
    config = with_validation(job(EPOCHS, resume=True), 1)
    config = bucket.job(config, by_epoch=True, interval=1, **options)
    falling = On(20, after_val_epoch=lambda r, metrics: metrics.update({'toy/loss': -r.epoch}))
    with pytest.raises(RuntimeError, match='broken'):
        train(0, tmp_path / 'a/run', with_faults(config, fault('fail', 14)), [falling])
    assert len(train(0, tmp_path / 'b/run', config, [falling]).batches) == 22
    names = [re.sub(r'-\w{8}', '-HASH', name) for name in bucket.names()]
    assert names == [
        *(
            f'{name}{end}.pth'
            for name in ('best_toy_loss_epoch_3', 'epoch_3')
            for end in ('-HASH', '')
        ),
        'last_checkpoint',
    ]
    load_checkpoint(model := ToyNet(), bucket.path('epoch_3.pth'))
    assert model.layers[0].weight.equal(bucket.load('epoch_3.pth')['state_dict']['layers.0.weight'])


def test_score_threshold_is_that_of_the_checkpoints_own_weights(
    tmp_path, bucket, monkeypatch, fresh_cache
):
    monkeypatch.chdir(tmp_path)
    config = edited(spots_job(), {'train_cfg.max_epochs': 2})
    build('disk', config).train()
    build('run', bucket.job(config, by_epoch=True, interval=1)).train()
    for name in ('epoch_1.pth', 'epoch_2.pth'):
        there = bucket.load(name)
        assert Threshold.of(there) == Threshold.of(torch.load(f'disk/{name}', weights_only=False))
        assert Threshold.of(there).step == there['meta']['iter']
    predict(config, 'disk/epoch_2.pth', 'here.csv')
    predict(config, bucket.path('epoch_2.pth'), 'there.csv')
    assert (tmp_path / 'there.csv').read_text() == (tmp_path / 'here.csv').read_text()


def test_damaged_object_is_passed_over(tmp_path, bucket):
    whole = train(0, tmp_path / 'a/run', bucket.job())
    bucket.backend.put(b'PK', bucket.path('iter_20.pth'))
    rest = train(0, tmp_path / 'b/run', bucket.job())
    assert rest.state == whole.state and len(rest.batches) == 4
    assert findings(tmp_path / 'b/run')[0]['files'] == [bucket.path('iter_20.pth')]


def test_first_upload_that_never_ended_does_not_block_the_command(tmp_path, bucket):
    (tmp_path / 'run').mkdir()
    (tmp_path / 'run/last_checkpoint').write_text(bucket.path('iter_4.pth'))
    assert len(train(0, tmp_path / 'run', bucket.job()).batches) == 20


def test_fresh_start_sets_the_objects_aside(tmp_path, server, bucket, monkeypatch):
    """The server is named in the config, which MMEngine's loaders do not see."""
    monkeypatch.setenv('AWS_ENDPOINT_URL', 'http://127.0.0.1:1')
    config = bucket.job(backend_args=dict(endpoint_url=f'http://127.0.0.1:{server}'))
    stopped_after(7, tmp_path / 'a/run', config)
    train(0, tmp_path / 'b/run', config | dict(resume=False, randomness=dict(seed=2)))
    (path,) = re.findall(
        r'give --resume (s3://\S+/checkpoints/step_7.pth)', log_text(tmp_path / 'b/run')
    )
    rest = train(0, tmp_path / 'c/run', config | dict(load_from=path))
    assert len(rest.batches) == 13 and rest.state == train(0, tmp_path / 'whole', saving(JOB)).state


def test_second_job_is_refused_also_from_another_machine(tmp_path, bucket, monkeypatch):
    monkeypatch.setattr(remote, 'RENEWAL', 0.25)
    config, records = bucket.job(), []

    def start_others(runner):
        records.append(json.loads(bucket.backend.get(bucket.path('.mmext.lock'))))
        for place in (records[0]['place'], 'elsewhere'):
            with monkeypatch.context() as own:
                own.setattr(remote.liveness, '_place', lambda place=place: place)
                with pytest.raises(ValueError, match='another job is training in s3://models'):
                    train(0, tmp_path / 'b/run', config)

    assert len(train(0, tmp_path / 'a/run', config, [On(before_train=start_others)]).batches) == 20
    dead = records[0] | dict(place='elsewhere', time=time.time())
    bucket.backend.put(json.dumps(dead).encode(), bucket.path('.mmext.lock'))
    assert train(0, tmp_path / 'b/run', config).batches == []


def test_job_that_has_lost_its_folder_writes_no_more(tmp_path, bucket):
    def take_over(runner, **_):
        if runner.iter == 6:
            runner.checkpoints.wait()
            record = json.loads(bucket.backend.get(path := bucket.path('.mmext.lock')))
            bucket.backend.put(json.dumps(record | dict(holder='other')).encode(), path)

    with pytest.raises(OSError, match=r'could not be written .*another job is training'):
        train(0, tmp_path / 'run', bucket.job(), [On(before_train_iter=take_over)])
    assert bucket.names() == ['.mmext.lock', 'iter_4.pth', 'last_checkpoint']


def test_failed_upload_ends_the_job_and_removes_nothing(tmp_path, bucket, monkeypatch):
    put, config = FsspecBackend.put, bucket.job(max_keep_ckpts=1)
    config['resilience'] = dict(storage_timeout=0.3)

    def refuse(backend, content, path):
        if path.endswith('iter_8.pth'):
            raise ConnectionError('no route')
        put(backend, content, path)

    with monkeypatch.context() as outage, pytest.raises(OSError, match=r'no route.*--resume'):
        outage.setattr(FsspecBackend, 'put', refuse)
        train(0, tmp_path / 'run', config)
    assert bucket.names() == ['iter_4.pth', 'last_checkpoint']
    assert len(train(0, tmp_path / 'run', config).batches) == 16


def test_store_that_cannot_be_used_is_refused_before_the_first_step(tmp_path, bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, 'gcsfs', None)
    for out_dir, kind, message in (
        ('s3://absent/runs', OSError, 's3://absent/runs/run cannot be written .* bucket exists'),
        ('gs://models', ImportError, 'gs:// needs gcsfs: pip install gcsfs'),
        ('s4://models', ValueError, 'is on no store that mmext or MMEngine knows'),
    ):
        runner = build(tmp_path / 'run', saving(JOB, out_dir=out_dir))
        with pytest.raises(kind, match=message):
            runner.train()
        assert runner.iter == 0


def test_backend_of_the_users_own(tmp_path):
    def on_disk(path):
        return path.replace('shelf://', f'{tmp_path}/shelf/')

    class Shelf(LocalBackend):
        def put(self, obj, filepath):
            super().put(obj, on_disk(filepath))

        def get(self, filepath):
            return super().get(on_disk(filepath))

        def exists(self, filepath):
            return super().exists(on_disk(filepath))

        def remove(self, filepath):
            os.remove(on_disk(filepath))

        def list_dir_or_file(self, dir_path, **options):
            return super().list_dir_or_file(on_disk(dir_path), **options)

    register_backend('shelf', Shelf, prefixes='shelf', force=True)
    config = saving(JOB, out_dir='shelf://models')
    stopped_after(7, tmp_path / 'a/run', config)
    assert len(train(0, tmp_path / 'b/run', config).batches) == 13
    train(0, tmp_path / 'c/run', config | dict(resume=False))
    assert len(list(tmp_path.glob('shelf/models/run/*/checkpoints/step_7.pth'))) == 1


def test_no_copy_is_left_for_azure_to_finish(monkeypatch):
    """Setting aside removes the source next, which would end a copy that is still under way."""
    fsspec = pytest.importorskip('fsspec')
    files = fsspec.filesystem('memory', skip_instance_cache=True)
    files.cp_file = lambda source, target: None
    monkeypatch.setitem(sys.modules, 'adlfs', fsspec)
    monkeypatch.setattr(fsspec, 'filesystem', lambda scheme, **options: files)
    backend = FsspecBackend('az')
    backend.put(b'weights', 'az://models/a.pth')
    backend.copyfile('az://models/a.pth', 'az://models/aside/a.pth')
    assert backend.get('az://models/aside/a.pth') == b'weights'
