import re

import pytest
from mmengine.runner import log_processor

from mmext.cli import main
from mmext.core.sizes import GIB, MIB
from mmext.memory import device
from tests.support.detectors import detector_config
from tests.support.gpu import FakeProbe
from tests.support.ranks import run_ranks
from tests.support.runs import On, build, findings, log_text, plain_config, read_records, scalars


def hook(interval):
    return [dict(type='GPUMemoryHook', interval=interval)]


def during_steps(train=None, val=None):
    """Acts after the step, but before any hook reads the probe."""
    return On(
        'HIGHEST',
        after_train_iter=lambda runner, **_: train and train(runner.iter + 1),
        after_val_iter=lambda runner, **_: val and val(),
    )


def test_without_a_gpu_it_invents_nothing(tmp_path, no_gpu):
    runner = build(tmp_path, detector_config(custom_hooks=hook(10)))
    runner.train()
    text = log_text(tmp_path)
    assert text.count('there is no GPU') == 1
    assert 'Job split: 50 samples in all, 50 a rank on 1 ranks; batch [2, 3] a rank' in text
    size = 4 * sum(p.numel() for p in runner.model.parameters())
    record = read_records(tmp_path, 'gpu_memory')[0][0]
    assert (record['parameters'], record['gradients'], record['optimizer']) == (size,) * 3
    assert record['batch']['shape'] == [3, 3, 32, 32] and record['batch']['boxes'] == 3
    assert record['format'] == 1 and not {'peak', 'allocated', 'reserved', 'free'} & set(record)
    assert not any('peak' in name for line in scalars(tmp_path) for name in line)


def test_each_mode_has_its_own_peak_and_reaches_the_backends(tmp_path, probe):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    backends = [dict(type='LocalVisBackend'), dict(type='TensorboardVisBackend')]
    config = plain_config(
        hook(50), visualizer=dict(type='Visualizer', name=tmp_path.name, vis_backends=backends)
    )
    load = during_steps(lambda step: probe.use(step * GIB), lambda: probe.use(GIB))
    runner = build(tmp_path, config, [load])
    runner.train()
    runner.test()
    merged = {name: value for line in scalars(tmp_path) for name, value in line.items()}
    peaks = [merged[f'memory_{mode}/rank0/peak_mib'] for mode in ('train', 'val', 'test')]
    assert peaks == [5 * 1024, 2 * 1024, 1024]
    assert merged['memory_val/rank0/free_mib'] == (16 - 5 - 0.5) * 1024
    assert merged['memory_train/rank0/batch_height'] == 8
    events = EventAccumulator(f'{runner.log_dir}/vis_data').Reload()
    assert events.Scalars('memory_val/rank0/peak_mib')[0].value == 2048


def test_the_peak_names_its_batch(tmp_path, probe):
    files = {}

    def load(runner, batch_idx, data_batch, outputs):
        files[runner.iter] = [sample.img_path for sample in data_batch['data_samples']]
        probe.use(2 * GIB if runner.iter == 3 else GIB)

    config = detector_config(custom_hooks=hook(10), train_cfg=dict(by_epoch=False, max_iters=10))
    build(tmp_path, config, [On('HIGHEST', after_train_iter=load)]).train()
    (record,) = read_records(tmp_path, 'gpu_memory')[0]
    assert record['batch']['files'] == files[3]
    parts = ('parameters', 'gradients', 'optimizer', 'activations')
    assert sum(record[part] for part in parts) == record['peak'] == 3 * GIB


@pytest.mark.parametrize('interval', [1, 3, 4, 7])
def test_mmengines_own_figure_stays_right(tmp_path, probe, monkeypatch, interval):
    def read_and_reset(_):
        peak = probe.peak()
        probe.reset_peak()
        return peak // MIB

    monkeypatch.setattr(log_processor, 'is_cuda_available', lambda: True)
    monkeypatch.setattr(log_processor, 'get_max_cuda_memory', read_and_reset)
    use = [9, 1, 1, 2, 3, 7, 1, 1, 1, 1, 1, 5]
    config = plain_config(hook(interval), size=24)
    config['default_hooks']['logger'] = dict(type='LoggerHook', interval=4)
    build(tmp_path, config, [during_steps(lambda step: probe.use(use[step - 1] * MIB))]).train()
    assert re.findall(r'Epoch\(train\).* memory: (\d+)', log_text(tmp_path)) == [
        '1033',
        '1031',
        '1029',
    ]
    ours = [r['peak'] for r in read_records(tmp_path, 'gpu_memory')[0] if r['mode'] == 'train']
    assert ours == [GIB + max(use[i : i + interval]) * MIB for i in range(0, 12, interval)]


def two_ranks(rank, work_dir, fault):
    probe = FakeProbe()
    probe.index = rank
    device.find_probe = lambda: probe

    def train(step):
        probe.use((1000 + 90 * (step * (rank + 1) % 7)) * MIB)
        if rank == 1 and fault == 'memory_growth':
            probe.held += 8 * MIB
        if rank == 1 and fault == 'rank_imbalance':
            probe.use(5 * GIB)
        if rank == 1 and fault == 'stray_context':
            probe.contexts = [0]
        # Much reserved memory is harmless until the allocator has to retry.
        probe.reserved = 9 * GIB
        probe.retries += rank == 1 and fault == 'fragmentation'

    def val():
        probe.use(4 * GIB if rank == 1 and fault == 'val_peak' else GIB)

    config = plain_config(hook(2), size=120)
    build(work_dir / str(rank), config, [during_steps(train, val)]).train()


@pytest.mark.parametrize(
    'fault', [None, 'memory_growth', 'fragmentation', 'rank_imbalance', 'val_peak', 'stray_context']
)
def test_rank_0_logs_all_ranks_and_their_findings_without_a_shared_disk(tmp_path, fault):
    run_ranks(two_ranks, 2, tmp_path, fault)
    work_dir = tmp_path / '0'
    assert [(f['kind'], f['rank']) for f in findings(work_dir)] == ([(fault, 1)] if fault else [])
    text = log_text(work_dir)
    assert ('GPU 0 (bus 0000:3B:00.0' in text) == (fault == 'stray_context')
    assert text.count('  rank 0: batch 2x3x8x8') == text.count('  rank 1: batch 2x3x8x8') == 16
    assert read_records(work_dir, 'gpu_memory')[1] == read_records(tmp_path / '1', 'gpu_memory')[1]


def test_a_fault_in_the_hook_does_not_stop_training(tmp_path, probe):
    probe.memory = lambda: 1 / 0
    runner = build(tmp_path, plain_config(hook(1)))
    runner.train()
    assert runner.iter == 4
    assert log_text(tmp_path).count('GPUMemoryHook failed and is off') == 1


def parts_of_a_rank(rank, work_dir, views):
    device.find_probe = FakeProbe
    config = plain_config([*hook(50), dict(type='EMAHook')], width=64)
    config['model_wrapper_cfg'] = dict(gradient_as_bucket_view=views)
    config['optim_wrapper']['optimizer'] = dict(
        type='ZeroRedundancyOptimizer', optimizer_type='SGD', lr=0.01, momentum=0.9
    )
    build(work_dir, config).train()
    return read_records(work_dir, 'gpu_memory')[rank][0]


@pytest.mark.parametrize('views', [False, True])
def test_buckets_averages_and_shards_are_not_taken_for_activations(tmp_path, views):
    records = run_ranks(parts_of_a_rank, 2, tmp_path, views)
    first, second = 4 * (64 * 3 * 9 + 64), 4 * (64 * 64 * 9 + 64)  # The two layers.
    assert [record['optimizer'] for record in records] == [second - 256, first + 256]
    for record in records:
        assert record['ema'] == first + second + 8  # With its count of steps.
        assert record.get('buckets') == (None if views else first + second)
        held = (3 if views else 4) * (first + second) + 8 + record['optimizer']
        assert record['activations'] == record['peak'] - held
    assert 'ema 151.' in log_text(tmp_path) and main(['report', str(tmp_path)]) == 0
