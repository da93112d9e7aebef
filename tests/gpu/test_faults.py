"""The cures whose way differs on a GPU."""

import sys
import threading

import pytest
import torch
from mmengine.config import Config

from mmext.monitor.records.run_records import RunRecords
from tests.engine.jobs import EPOCHS, job, saving, train
from tests.support.faults import in_step, with_faults
from tests.support.gpu import IS_SIMULATED
from tests.support.ranks import output_of
from tests.support.runs import On, build, findings
from tests.support.zoo import zoo_job


@pytest.mark.gpu(
    "A NaN in YOLOX's assigner, which ends the CUDA context, costs that step and a restart"
)
def test_a_nan_that_fails_an_assert_in_a_kernel(tmp_path):
    config = with_faults(zoo_job('YOLOX', tmp_path, ranks=1), in_step('with_nan', 6))
    config['custom_imports']['imports'] += ['tests.support.faults']
    Config(config).dump(tmp_path / 'job.py')
    words = 'train', tmp_path / 'job.py', '--work-dir', tmp_path / 'run', '--max-restarts', 1
    output_of(sys.executable, '-m', 'mmext', *words)
    records = RunRecords.load(tmp_path / 'run')
    assert [record['step'] for record in records.curve if 'loss' in record] == [1, 2, 3, 4, 5, 7, 8]
    # The simulated GPU has the CPU's kernels, which raise an ordinary error.
    assert IS_SIMULATED or 'device-side assert' in records.attempts[0].error['error']


@pytest.mark.gpu('A divergence is rolled back, also under mixed precision')
@pytest.mark.parametrize('wrapper', ['OptimWrapper', 'AmpOptimWrapper'])
def test_rollback(tmp_path, wrapper):
    config = job(EPOCHS | dict(max_epochs=6), param_scheduler=None)
    config['optim_wrapper'] |= dict(type=wrapper, accumulative_counts=1)
    config = with_faults(saving(config, interval=1), in_step('with_rate', 33, rate=30))
    weights = torch.tensor(train(0, tmp_path, config).state['0.layers.3.weight'])
    (finding,) = (found for found in findings(tmp_path) if found['kind'] == 'diverged')
    assert 'back to step 24' in finding['message'] and weights.abs().max() < 2


@pytest.mark.gpu("A hung job is saved while a kernel holds up the step's stream", only='real')
def test_saving_beside_a_kernel_that_waits(tmp_path):
    """The kernel stands in for one of NCCL's, and the main thread for the watchdog's."""

    def hang(runner, **_):
        if runner.iter == 14:
            torch.cuda._sleep(20 * 10**9)  # Ten seconds or more.
            held = torch.cuda.current_stream().record_event()
            (watchdog := threading.Thread(target=runner.monitor.before_abort)).start()
            watchdog.join()
            raise SystemExit(held.query())

    with pytest.raises(SystemExit) as end:
        build(tmp_path, saving(job(EPOCHS), interval=1), [On(before_train_iter=hang)]).train()
    assert end.value.code is False and (tmp_path / 'step_14.pth').exists()
