import pytest

from mmext.core.sizes import GIB, MIB
from mmext.monitor.probes import device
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
