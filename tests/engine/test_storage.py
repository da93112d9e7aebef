"""A read or a write that fails in a passing way is tried again, and changes nothing."""

import errno
import urllib.request

import pytest
from mmengine.fileio import LocalBackend
from mmengine.registry import DATASETS
from shapely import box

from mmext.core.errors import DeliberateError
from mmext.core.storage import StorageTimeout, is_passing
from mmext.geo.io import network
from tests.support.faults import ShakyDisk, fault, in_step, with_faults
from tests.support.ranks import run_ranks
from tests.support.runs import On, build, findings, log_text
from tests.support.scenes import write_labels, write_scene
from tests.support.servers import DROP, Server
from tests.support.tile_runs import tile_config
from tests.support.toy import Numbered, toy_loader

from .jobs import EPOCHS, job, report, saving, state_of, states, train, with_validation

SEED = dict(randomness=dict(seed=0))


@DATASETS.register_module(force=True)
class OnShakyDisk(Numbered):
    """It fails after it has drawn its random numbers."""

    def __init__(self, size, **options):
        super().__init__(size)
        self.pipeline.transforms.append(ShakyDisk(**options))


def shaky(folder, workers=0, lost=(), **resilience):
    dataset = dict(type='OnShakyDisk', size=24, until=str(folder / 'until'), lost=lost)
    config = job(EPOCHS, toy_loader(dataset=dataset, num_workers=workers), resume=True, **SEED)
    config['resilience'] |= resilience
    return saving(config, interval=1)


def outage(folder, step, seconds, **options):
    return fault('outage', step, until=str(folder / 'until'), seconds=seconds, **options)


def kinds(folder):
    return [found['kind'] for found in report(folder)['findings']]


def train_here(*args):
    """A rank imports this module, and with it the classes above."""
    return train(*args)


@pytest.mark.parametrize(('workers', 'seed_steps'), [(0, True), (0, False), (2, True)])
def test_an_outage_is_waited_out(tmp_path, workers, seed_steps):
    config = shaky(tmp_path, workers, seed_steps=seed_steps)
    whole = run_ranks(train_here, 2, tmp_path / 'whole', config)
    hit = run_ranks(train_here, 2, tmp_path / 'hit', with_faults(config, outage(tmp_path, 5, 1.2)))
    assert states(hit) == states(whole) and hit[1].batches == whole[1].batches
    (event,) = report(tmp_path / 'hit')['timeline']
    assert event['kind'] == 'storage_outage' and event['seconds'] > 0.5


def test_an_outage_in_a_validation_costs_no_score(tmp_path):
    config = with_validation(shaky(tmp_path), 1)
    config['val_dataloader']['dataset'] = config['train_dataloader']['dataset']
    train(0, tmp_path, with_faults(config, outage(tmp_path, 12, 0.3, at='before_val_iter')))
    assert log_text(tmp_path).count('toy/loss') == 3 and kinds(tmp_path) == ['storage_outage']


@pytest.mark.slow
def test_the_watchdog_knows_why_a_worker_waits(tmp_path):
    watchdog = dict(type='HangWatchdogHook', timeout=1.5, abort=True)
    config = with_faults(shaky(tmp_path, workers=1), outage(tmp_path, 5, 4), watchdog)
    run_ranks(train_here, 2, tmp_path, config)
    assert set(kinds(tmp_path)) == {'long_wait', 'storage_outage'}
    assert 'waits for its storage' in log_text(tmp_path)


def test_an_outage_that_lasts_ends_the_job_saved_and_blames_no_sample(tmp_path):
    config = shaky(tmp_path, storage_timeout=0.3)
    with pytest.raises(StorageTimeout, match=r'does not answer.*raise resilience.storage_timeout'):
        train(0, tmp_path, with_faults(config, outage(tmp_path, 16, 100)))
    (tmp_path / 'until').unlink()
    rest = train(0, tmp_path, config)
    assert len(rest.batches) == 19 and rest.state == train(0, tmp_path / 'whole', config).state
    assert kinds(tmp_path) == []


def test_a_file_whose_error_never_passes_is_waited_for_once_and_then_replaced(tmp_path):
    outcome = train(0, tmp_path, shaky(tmp_path, lost=[7], storage_timeout=0.3))
    assert len(outcome.batches) == 36 and kinds(tmp_path) == ['bad_sample']
    assert log_text(tmp_path).count('is tried again for up to 0.3 s') == 1


def test_files_that_are_missing_are_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(ShakyDisk, '__call__', lambda *_: open(tmp_path / 'absent.jpg'))  # noqa: SIM115
    with pytest.raises(DeliberateError, match='Check data_root'):
        train(0, tmp_path, shaky(tmp_path))
    assert 'tried again' not in log_text(tmp_path)


def test_a_checkpoint_is_written_again(tmp_path, monkeypatch):
    put, failures = LocalBackend.put, [errno.EIO, errno.ESTALE]

    def shaky_put(self, content, path):
        put(self, content[:100], path)
        if 'epoch_2' in str(path) and failures:
            raise OSError(failures.pop(), 'the disk does not answer')
        put(self, content, path)

    monkeypatch.setattr(LocalBackend, 'put', shaky_put)
    whole = train(0, tmp_path, shaky(tmp_path))
    assert not failures and kinds(tmp_path) == ['storage_outage']
    again = shaky(tmp_path) | dict(load_from=str(tmp_path / 'epoch_2.pth'))
    assert train(0, tmp_path / 'again', again).state == whole.state


def test_a_full_disk_under_the_logs_costs_only_their_lines(tmp_path):
    config = shaky(tmp_path) | dict(default_hooks=dict(logger=dict(type='LoggerHook', interval=1)))
    full = in_step('fill_log_disk', 4) | dict(priority='LOWEST')
    assert len(train(0, tmp_path, with_faults(config, full)).batches) == 36
    (file,) = tmp_path.glob('*/vis_data/scalars.json')
    assert len(file.read_text().splitlines()) in (34, 35)
    assert log_text(tmp_path).count('LocalVisBackend cannot write') == 1


@pytest.mark.parametrize(
    ('status', 'passes'), [(503, True), (429, True), (DROP, True), (403, False)]
)
def test_a_servers_answers(tmp_path, status, passes):
    with Server(tmp_path) as server, pytest.raises(OSError) as error:
        server.fail(1, status)
        urllib.request.urlopen(f'http://127.0.0.1:{server.port}/a.jpg', timeout=10)
    assert is_passing(error.value) == passes


def on_a_remote_scene(rank, folder, port, server_faults):
    network._RETRY_PAUSES = ()
    scenes = dict(
        scenes=f'http://127.0.0.1:{port}/a.tif', ann_file='a.json', cache=dict(size='4MiB')
    )
    config = tile_config(
        folder,
        scenes,
        None,
        log_processor=dict(by_epoch=False),
        runner_type='ResilientRunner',
        **SEED,
    )
    config['train_cfg'] = dict(by_epoch=False, max_iters=6)
    config['train_dataloader'] |= dict(sampler=dict(type='DefaultSampler'))
    hit = On(
        before_train_epoch=lambda _: server_faults and server_faults[0].fail(*server_faults[1:])
    )
    runner = build(folder / f'run{len(server_faults)}', config, [hit])
    runner.train()
    return state_of(runner), {found['kind'] for found in findings(runner.work_dir)}


@pytest.mark.stack
@pytest.mark.parametrize('status', [503, DROP])
def test_a_scene_whose_server_fails_for_a_while(tmp_path, status):
    write_scene(tmp_path / 'a.tif', 2048, 2048, tiled=True)
    write_labels(tmp_path / 'a.json', [box(10, 10, 40, 40)])
    with Server(tmp_path) as server:
        cue = Cue(server)
        ((whole, _),) = run_ranks(on_a_remote_scene, 1, tmp_path, server.port, ())
        ((hit, found),) = run_ranks(on_a_remote_scene, 1, tmp_path, server.port, (cue, 7, status))
    assert hit == whole and 'storage_outage' in found and 'bad_sample' not in found


class Cue:
    """As much of the server as another process can be given."""

    def __init__(self, server):
        self._fault, self._faults = server._fault, server._faults

    fail = Server.fail
