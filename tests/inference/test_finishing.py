"""Several processes, kills and bad scenes give the map that one unbroken process does."""

import os
import signal
import socket
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from multiprocessing.connection import Client
from pathlib import Path

import numpy as np
import psutil
import pytest
import shapely

from mmext import CachedRasterDataset
from mmext.cli import main, progress_bar
from mmext.dist.env import free_port
from mmext.geo.stitching.object_store import ObjectStore
from mmext.geo.writers.output import Output
from mmext.geo.writers.table import Table
from mmext.inference import store_server, task_queue, tasks
from mmext.inference.replicas import Replicas
from tests.support.forked import forked_output
from tests.support.ranks import command, run_ranks, started, wait_until
from tests.support.scenes import write_scene
from tests.support.spots import (
    in_pixels,
    orchard,
    painted,
    predict,
    predict_words,
    read_map,
    write_map,
    write_part,
)

TREES = orchard(480)
GROUND = painted(TREES, 480, 480)
APART = dict(mosaic=False)
TILES, A_TASK = 9 * 12 + 4 * 12, 4


@pytest.fixture
def county(tmp_path, monkeypatch):
    """Two scenes that overlap, and are tiled apart. Returns their map, as the bytes of a CSV file."""
    write_part(tmp_path / 'in/a.tif', GROUND, 0, 0, 360, 480, compress='deflate', blockysize=8)
    write_part(tmp_path / 'in/b.tif', GROUND, 320, 0, 160, 480, compress='deflate', blockysize=8)
    assert main(predict_words(tmp_path, 'in', 'whole.csv', overlap=24, mosaic=False)) == 0
    monkeypatch.setattr(tasks, '_TASK_PIXELS', A_TASK * 64**2)
    return (tmp_path / 'whole.csv').read_bytes()


def note_tiles(root, name, before=lambda count: None):
    """In a process of its own: tasks are small, and the tiles of each are noted as it starts."""
    tasks._TASK_PIXELS, tasks._COMMIT_SECONDS = A_TASK * 64**2, 0
    do, begun = Replicas._do, []

    def noting(lanes, task, *args):
        begun.append(task)
        before(len(begun))
        with (root / name).open('a') as file:
            file.write('.' * len(task.tiles))
        return do(lanes, task, *args)

    Replicas._do = noting


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def killed_at(rank, root, moment):
    note_tiles(root, 'done', lambda count: die() if count == moment else None)
    leader = os.getpid()

    def kill_leader(*_):
        os.kill(leader, signal.SIGKILL)
        die()

    if moment == 'merging':
        ObjectStore.add = kill_leader
    elif moment == 'writing':
        Table._rows = kill_leader
    elif moment == 'renaming':
        Output.put_in_place = die
    return main(predict_words(root, 'in', 'out.csv', '--resume'))


def test_killed_at_seeded_moments_and_resumed(tmp_path, county):
    moments = [*np.random.default_rng(0).integers(5, 13, 3).tolist(), 'merging', 'writing']
    moments.append('renaming')
    for moment in moments:
        with started(killed_at, 1, tmp_path, moment) as job:
            assert job.outcomes(60) == [None] and not (tmp_path / 'out.csv').exists()
    assert run_ranks(killed_at, 1, tmp_path, None) == [0]
    assert (tmp_path / 'out.csv').read_bytes() == county and county.count(b'\n') == len(TREES) + 1
    assert TILES <= (tmp_path / 'done').stat().st_size <= TILES + 3 * 2 * A_TASK
    assert not (tmp_path / 'out.csv.resume').exists()


def interrupted(root, after=40, **options):
    def stop(done, total):
        if done >= after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_map(root, 'out.csv', 'in', APART, 24, progress=stop, **options)


def first_step(root, **options):
    steps = []
    write_map(root, 'out.csv', 'in', APART, 24, progress=lambda *s: steps.append(s), **options)
    assert steps[-1] == (TILES, TILES)
    return steps[0][0]


def test_forgetting_resume_loses_nothing_and_other_settings_are_refused(tmp_path, county, log):
    interrupted(tmp_path, 80)
    interrupted(tmp_path, 1)
    assert 'tiles from an earlier run' in log() and 'add --resume' in log()
    with pytest.raises(ValueError, match=r'out\.csv\.resume is of a run with another --score-thr'):
        first_step(tmp_path, resume=True, score_thr=0.6)
    assert first_step(tmp_path, resume=True) >= 80 and (tmp_path / 'out.csv').read_bytes() == county


def test_without_resume_no_earlier_result_is_merged(tmp_path, county):
    interrupted(tmp_path, TILES)
    with closing(sqlite3.connect(tmp_path / 'out.csv.resume/tiles.sqlite')) as file, file:
        assert file.execute('UPDATE tasks SET seen = zeroblob(4)').rowcount == TILES / A_TASK
    assert first_step(tmp_path) == A_TASK and (tmp_path / 'out.csv').read_bytes() == county


def test_a_scene_that_has_changed_is_done_again(tmp_path, county):
    interrupted(tmp_path, TILES)
    write_part(tmp_path / 'in/a.tif', np.ones_like(GROUND), 0, 0, 360, 480)
    assert first_step(tmp_path, resume=True) == 4 * 12
    assert b'a.tif' not in (tmp_path / 'out.csv').read_bytes()


def test_a_journal_that_is_in_use_damaged_or_newer(tmp_path, county):
    interrupted(tmp_path)
    held, path = tasks.Journal(tmp_path / 'out.csv'), tmp_path / 'out.csv.resume/tiles.sqlite'
    with pytest.raises(OSError, match=r'another process is writing .*out\.csv'):
        first_step(tmp_path)
    held.close(is_needed=True)
    sqlite3.connect(path).execute('PRAGMA user_version = 3').connection.close()
    with pytest.raises(ValueError, match=r'format 3.*upgrade mmext'):
        first_step(tmp_path, resume=True)
    path.write_text('not a database, but long enough to be taken for one')
    with pytest.raises(ValueError, match=r'out\.csv\.resume is damaged.*remove it'):
        first_step(tmp_path, resume=True)


def damage(path):
    """A few strips in the middle, so that the file still opens."""
    content = bytearray(whole := path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 60] = b'\xff' * 60
    path.write_bytes(content)
    return whole


def test_bad_scenes_end_the_run_or_are_listed_and_can_be_added_later(tmp_path, county, capsys):
    whole = damage(tmp_path / 'in/a.tif')
    assert main(predict_words(tmp_path, 'in', 'out.csv')) == 2
    assert 'a.tif: cannot read the window' in (error := capsys.readouterr().err)
    assert '--skip-bad' in error and not (tmp_path / 'out.csv').exists()

    (tmp_path / 'in/empty.tif').touch()
    (tmp_path / 'all.txt').write_text('in/a.tif\nin/b.tif\nin/empty.tif\nin/gone.tif\n')
    # The cache would read all of so small a scene as one block.
    flags = '--skip-bad', '--cfg-options', 'test_dataloader.dataset.cache.size=0'
    assert main(predict_words(tmp_path, 'all.txt', 'out.csv', *flags)) == 3
    assert '3 of the scenes are left out' in capsys.readouterr().err
    lines = (tmp_path / 'out.csv.skipped.txt').read_text().splitlines()
    assert [Path(line).name for line in lines[1::2]] == ['a.tif', 'empty.tif', 'gone.tif']
    assert 'of its 108 tiles are left out' in lines[0] and 'cannot be opened' in lines[2]
    assert 0.7 * len(county) < len((tmp_path / 'out.csv').read_bytes()) < len(county)

    (tmp_path / 'in/a.tif').write_bytes(whole)
    (tmp_path / 'in/empty.tif').unlink()
    assert first_step(tmp_path, resume=True, skip_bad=True) == 4 * 12
    assert (tmp_path / 'out.csv').read_bytes() == county and not list(tmp_path.glob('out.csv.*'))


def test_nothing_but_bad_scenes_is_an_error(tmp_path):
    (tmp_path / 'a.tif').touch()
    with pytest.raises(ValueError, match=r'no scene can be mapped.*a\.tif cannot be opened'):
        write_map(tmp_path, skip_bad=True)


def test_a_map_is_not_replaced_by_one_of_no_tile(tmp_path, county):
    damage(tmp_path / 'in/a.tif')
    assert main(predict_words(tmp_path, 'in/a.tif', 'whole.csv', '--skip-bad')) == 2
    assert (tmp_path / 'whole.csv').read_bytes() == county


def test_a_scene_without_a_crs_among_others_can_be_skipped(tmp_path, county):
    write_scene(tmp_path / 'in/0.png', pixels=GROUND, driver='PNG', crs=None, transform=None)
    assert main(predict_words(tmp_path, 'in', 'out.csv', '--skip-bad')) == 3
    assert (tmp_path / 'out.csv').read_bytes() == county
    assert '0.png has no CRS' in (tmp_path / 'out.csv.skipped.txt').read_text()


def as_task_of_srun(rank, root, port, fate):
    """The other machine has its copy of the scenes in another folder, and does not write."""
    names = dict(SLURM_PROCID=rank, SLURM_NTASKS=3, SLURM_LOCALID=0, MASTER_PORT=port)
    os.environ.update({name: str(value) for name, value in names.items()})
    task_queue._PATIENCE = 0.5

    def before(count):
        (root / f'began{rank}').touch()
        if rank == 2 and fate == 'dies' and count == 1:
            die()
        wait_until((root / 'began2').exists, 30)

    # The helpers take turns to begin, or the quicker one could draw all tasks.
    if rank == 2:
        wait_until((root / 'began1').exists, 30)
    note_tiles(root, f'done{rank}', before)
    folder = 'copy' if rank == 2 else 'in'
    return main(predict_words(root, folder, f'out{rank}.csv', '--launcher', 'slurm'))


@pytest.mark.parametrize('fate', ['helps', 'dies', 'has a damaged copy', 'has another scene'])
def test_machines_share_a_scene_and_need_no_helper_to_last(tmp_path, county, fate):
    (tmp_path / 'copy').mkdir()
    for name in ('a.tif', 'b.tif'):
        (tmp_path / 'copy' / name).write_bytes((tmp_path / 'in' / name).read_bytes())
    if fate == 'has a damaged copy':
        damage(tmp_path / 'copy/a.tif')
    elif fate == 'has another scene':
        write_part(tmp_path / 'copy/a.tif', np.ones_like(GROUND), 0, 0, 360, 480)
    with started(as_task_of_srun, 3, tmp_path, free_port(), fate) as job:
        assert job.outcomes() == [(True, 0), (True, 0), None if fate == 'dies' else (True, 0)]
    assert (tmp_path / 'out0.csv').read_bytes() == county
    assert (tmp_path / 'done0').stat().st_size < TILES and not list(tmp_path.glob('out[12]*'))


@pytest.mark.slow
@pytest.mark.stack
def test_under_torchrun(tmp_path, county):
    torchrun = '-m', 'torch.distributed.run', '--nproc_per_node=2'
    words = f'--master_port={free_port()}', '--monitor_interval=0.1', '-m', 'mmext'
    text = forked_output(*torchrun, *words, *predict_words(tmp_path, 'in', 'out.csv'))
    assert text.count('Wrote') == 1 and (tmp_path / 'out.csv').read_bytes() == county


def listening_addresses(processes):
    sockets = (each for process in processes for each in process.net_connections())
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def let_in(rank):
    with store_server.hosting(0, 'ours', is_one_machine=False) as port:
        store_server.join('127.0.0.1', port, 'ours').set('task', 'first')
        with pytest.raises(ValueError, match=r'another secret.*MMEXT_SECRET'):
            store_server.join('127.0.0.1', port, 'theirs')
        with Client(('127.0.0.1', port)) as stranger:  # It skips the proof.
            stranger.send_bytes(b'set\0task\0forged')
            assert [stranger.recv_bytes()[:9] for _ in range(2)] == [b'#CHALLENG', b'#FAILURE#']
        with socket.create_connection(('127.0.0.1', port)):  # A silent stranger holds nobody up.
            assert store_server.join('127.0.0.1', port, 'ours').get('task') == b'first'
        with (
            pytest.raises(OSError, match=f'port {port} cannot be used'),
            store_server.hosting(port, '', False),
        ):
            pass


def test_only_a_process_with_the_secret_gets_in():
    run_ranks(let_in, 1)


def test_the_users_secret_is_made_once_and_is_private(tmp_path, monkeypatch):
    monkeypatch.delenv('MMEXT_SECRET')
    monkeypatch.setenv('XDG_CONFIG_HOME', str(tmp_path))
    with ThreadPoolExecutor(8) as tasks_of_a_job:
        (secret,) = set(tasks_of_a_job.map(lambda _: store_server.users_secret(), range(8)))
    (file,) = (tmp_path / 'mmext').iterdir()
    assert len(secret) == 64 and file.stat().st_mode & 0o777 == 0o600
    monkeypatch.setenv('XDG_CONFIG_HOME', str(file))
    with pytest.raises(OSError, match='set MMEXT_SECRET'):
        store_server.users_secret()


@pytest.mark.slow
def test_nproc_listens_on_loopback_and_ends_with_the_first(tmp_path, county):
    words = predict_words(tmp_path, 'in', 'out.csv', '--nproc', 3)
    with command(sys.executable, '-m', 'mmext', *words) as job:
        first = psutil.Process(job.pid)
        others = wait_until(lambda: len(first.children()) == 3 and first.children())
        listening = wait_until(lambda: listening_addresses(others))
        job.kill()
        assert listening == {'127.0.0.1'}
        wait_until(lambda: all(not o.is_running() or o.status() == 'zombie' for o in others), 30)


def test_a_log_gets_the_time_left_without_counting_resumed_tiles(monkeypatch, capsys):
    monkeypatch.setattr(progress_bar, '_LINE_SECONDS', 0)
    with progress_bar.shown_progress() as show:
        show('Tiles', 500_000, 1_000_000)
        for done in (1, 2, 3):
            time.sleep(0.01)
            show('Tiles', 500_000 + done, 1_000_000)
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith('Tiles: 500,003 of 1,000,000, ') and last.endswith(' left')
    assert ', 0:' not in last  # At least an hour, at 100 tiles a second.


def test_a_subclass_of_the_dataset_prepares_the_tiles(tmp_path):
    class Inverted(CachedRasterDataset):
        def prepare_data(self, idx):
            packed = super().prepare_data(idx)
            return dict(packed, inputs=255 - packed['inputs'])

    write_scene(tmp_path / 'a.tif', pixels=255 - painted({(10, 10, 30, 30): 200}))
    assert in_pixels(predict(tmp_path, dataset=dict(type=Inverted))[0]) == [[10, 10, 30, 30]]
    assert shapely.area(read_map(tmp_path / 'out.gpkg')[0]) == [100]
