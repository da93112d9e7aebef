"""Epochs that would hang, in real two-rank runs."""

import time
from types import SimpleNamespace

from mmext.dist import store
from mmext.monitor.hooks import launch_checks
from mmext.monitor.records.run_records import RunRecords
from tests.support.detectors import detector_config
from tests.support.ranks import started
from tests.support.runs import On, build, findings, plain_config

HOOK = [dict(type='PhaseTimerHook')]
ERROR = 'would hang: the ranks have different numbers'


def errors(function, work_dir):
    with started(function, 2, work_dir) as job:
        outcomes = job.outcomes()
    assert not any(returned for returned, _ in outcomes)
    assert [finding['kind'] for finding in findings(work_dir)] == ['uneven_steps']
    return [error for _, error in outcomes]


def stock_samplers(rank, work_dir):
    stock = 'mmdet.datasets.samplers.'
    loader = dict(
        sampler=dict(type=f'{stock}MultiDataSampler', dataset_ratio=[1, 1], seed=0),
        batch_sampler=dict(type=f'{stock}MultiDataAspectRatioBatchSampler', num_datasets=2),
    )
    config = detector_config(
        loader=loader, custom_hooks=HOOK, train_cfg=dict(by_epoch=True, max_epochs=20)
    )
    build(work_dir, config).train()


def test_mmdets_uneven_sampler_is_stopped_before_it_hangs(tmp_path):
    assert all(ERROR in error for error in errors(stock_samplers, tmp_path))
    steps = [sum(p['steps'] for p in own) for own in RunRecords.load(tmp_path).periods.values()]
    assert steps[0] == steps[1]


def train_unevenly(rank, work_dir, late_rank, delay):
    pause = On(before_train_epoch=lambda _: time.sleep(delay * (rank == late_rank)))
    build(work_dir, plain_config(HOOK, size=8 + 4 * rank), [pause]).train()


def slow_to_wake(rank, work_dir):
    if rank == 1:
        store.time = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: time.sleep(2))
    train_unevenly(rank, work_dir, late_rank=0, delay=0.5)


def test_the_stores_host_stays_until_every_rank_knows(tmp_path):
    assert all(ERROR in error for error in errors(slow_to_wake, tmp_path))


def given_up_on(rank, work_dir):
    launch_checks.PATIENCE = 0.1
    train_unevenly(rank, work_dir, late_rank=1, delay=2)


def test_rank_that_comes_after_the_others_went_on_still_reports(tmp_path):
    went_on, late = errors(given_up_on, tmp_path)
    assert ERROR in late and ERROR not in went_on
