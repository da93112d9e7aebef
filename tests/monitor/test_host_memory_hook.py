import numpy as np
import pytest

from mmext.core.sizes import GIB, MIB
from mmext.monitor.findings.memory_use import HostJudge
from tests.support.detectors import detector_config
from tests.support.ranks import run_ranks
from tests.support.runs import On, build, findings, log_text, plain_config, read_records
from tests.support.scenes import PIPELINE, write_scene

HOOK = [dict(type='HostMemoryHook', interval=2)]


def train_on_tiles(rank, root):
    dataset = dict(type='CachedRasterDataset', scenes=str(root), tile_size=64, pipeline=PIPELINE)
    loader = dict(
        batch_size=2,
        num_workers=2,
        persistent_workers=True,
        sampler=dict(type='TileSampler'),
        batch_sampler=None,
        dataset=dataset,
    )
    build(root / 'run', detector_config(loader=loader, custom_hooks=HOOK)).train()


def test_logs_each_rank_with_its_workers_and_the_cache(tmp_path):
    write_scene(tmp_path / 'a.tif')
    run_ranks(train_on_tiles, 2, tmp_path)
    text = log_text(tmp_path / 'run')
    assert text.count('  rank 1: ') == text.count('Host memory at step') == 8
    last = read_records(tmp_path / 'run', 'host_memory')[1][-1]
    assert last['workers'] == 2 and 20 * MIB < last['heap'] <= last['pss']
    assert (last['cache']['misses'], last['cache']['evictions']) == (1, 0)
    assert not findings(tmp_path / 'run')


def train_holding(rank, work_dir, most):
    kept = []

    def keep(runner, **_):
        kept.append(np.ones(8 * MIB, np.uint8))
        if len(kept) > most:
            kept.clear()

    build(work_dir, plain_config(HOOK, size=120), [On(after_train_iter=keep)]).train()


@pytest.mark.parametrize(('most', 'found'), [(1000, ['host_memory_growth']), (9, [])])
def test_steady_growth_is_found_and_a_sawtooth_is_not(tmp_path, most, found):
    run_ranks(train_holding, 1, tmp_path, most)
    assert [finding['kind'] for finding in findings(tmp_path)] == found


def test_little_memory_left_is_found(tmp_path, monkeypatch):
    from mmext.core.processes import host_memory
    from mmext.monitor.probes import process_tree
    from tests.test_host_memory import write_cgroup

    write_cgroup(tmp_path, '0::/', '', {'memory.max': 1000 * MIB, 'memory.current': 990 * MIB})
    monkeypatch.setattr(process_tree, 'host_memory', lambda: host_memory(tmp_path))
    build(tmp_path, plain_config(HOOK)).train()
    assert 'Only 10.0 MiB of 1000.0 MiB of RAM is left' in log_text(tmp_path)


def test_a_large_machine_is_not_low_with_50_gib_left():
    record = dict(rank=0, step=1, heap=0, limit=2048 * GIB)
    assert list(HostJudge().judge(record | dict(available=50 * GIB))) == []
    assert next(HostJudge().judge(record | dict(available=5 * GIB))).kind == 'host_memory_low'
