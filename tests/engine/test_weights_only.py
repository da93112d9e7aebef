"""From torch 2.6 on, a checkpoint is opened without running its author's code."""

import os
import pickle
from collections import deque

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.logging import HistoryBuffer
from mmengine.runner import checkpoint

from mmext.core.errors import TRUST_VARIABLE
from tests.support.runs import build

from .jobs import STEPS, job, stopped_after, train

pytestmark = pytest.mark.skipif(torch.__version__ < '2.6', reason='torch runs any code')
stock_mmengine = pytest.mark.skipif(
    hasattr(checkpoint, '_safe_torch_load'), reason='this MMEngine turns weights_only off itself'
)


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@stock_mmengine
def test_a_whole_checkpoint_loads_under_weights_only(tmp_path):
    train(0, tmp_path, job(STEPS | dict(max_iters=2)))
    content = torch.load(tmp_path / 'iter_2.pth', weights_only=True)
    assert content['message_hub']['log_scalars']['train/loss'].statistics('mean') > 0
    numbers = [np.float32(1), np.arange(3, dtype=np.uint8), np.array(['oak']), np.True_]
    torch.save(numbers, tmp_path / 'numbers.pth')
    np.testing.assert_equal(torch.load(tmp_path / 'numbers.pth', weights_only=True), numbers)


@pytest.mark.parametrize('arguments', [(HistoryBuffer, '__init__'), (np.ndarray, 'min')])
def test_getattr_reaches_only_the_logs_statistics(tmp_path, arguments):
    torch.save(Calls(getattr, *arguments), tmp_path / 'a.pth')
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / 'a.pth', weights_only=True)


@stock_mmengine
@pytest.mark.parametrize('use', ['load_from', 'resume from it', 'lies in the folder'])
@pytest.mark.stack(every_case=True)
def test_anothers_file_runs_no_code(tmp_path, monkeypatch, use):
    file, trace = tmp_path / 'iter_9.pth', tmp_path / 'it has run'
    torch.save(dict(state_dict={}, meta=Calls(os.makedirs, str(trace))), file)
    config = job(STEPS, resume=use != 'load_from')
    if use == 'lies in the folder':
        with pytest.raises(ValueError, match=TRUST_VARIABLE):
            build(tmp_path, config).train()
    else:
        with pytest.raises(
            ValueError, match=rf'iter_9.pth holds a os.makedirs.*{TRUST_VARIABLE}=1'
        ):
            build(tmp_path / 'run', config | dict(load_from=str(file))).train()
    assert not trace.exists() and file.exists()


class Recent(Hook):
    def __init__(self):
        self.steps = deque(maxlen=30)

    def after_train_iter(self, runner, **_):
        self.steps.append(runner.iter)

    def state_dict(self):
        return dict(steps=self.steps)

    def load_state_dict(self, state):
        self.steps = state['steps']


def test_a_job_resumes_its_own_checkpoint_whatever_it_holds(tmp_path, monkeypatch):
    config = job(STEPS, custom_hooks=[dict(type=Recent)], resume=True)
    stopped_after(6, tmp_path, config)
    (runner := build(tmp_path, config)).train()
    (hook,) = (hook for hook in runner.hooks if isinstance(hook, Recent))
    assert runner.first_step == 6 and list(hook.steps) == list(range(20))
    assert TRUST_VARIABLE not in os.environ
    monkeypatch.setenv(TRUST_VARIABLE, '1')  # The remedy for anyone else.
    build(tmp_path / 'other', config).load_checkpoint(str(tmp_path / 'iter_6.pth'))
