"""Things that go wrong on cue. Configs name them, so that they reach ranks that a launcher starts."""

import os
import signal
import time
from pathlib import Path

import psutil
import torch
from mmengine.fileio import LocalBackend
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.registry import HOOKS, MODELS

from mmext.dist.env import job_env

from .toy import ToyNet


def signal_rank(runner, name):
    signal.raise_signal(signal.Signals[name])


def signal_rank_and_workers(runner, name):
    workers = psutil.Process().children()
    assert workers
    for process in (*workers, psutil.Process()):
        process.send_signal(signal.Signals[name])


def kill_worker(runner):
    psutil.Process().children()[0].kill()


def die_within_save(runner, skip=0):
    """Half of the file reaches the disk, after ``skip`` whole ones."""
    put, calls = LocalBackend.put, []

    def put_half(self, content, path):
        calls.append(path)
        put(self, content if len(calls) <= skip else content[: len(content) // 2], path)
        if len(calls) > skip:
            os.kill(os.getpid(), signal.SIGKILL)

    LocalBackend.put = put_half


def save_slowly(runner, seconds):
    put = LocalBackend.put
    LocalBackend.put = lambda *args: time.sleep(seconds) or put(*args)


def fill_disk(runner):
    """Each later checkpoint goes to /dev/full, whose every write the kernel refuses."""
    put = LocalBackend.put

    def put_on_full_disk(self, content, path):
        put(self, content[: len(content) // 2], path)
        put(self, content, '/dev/full')

    LocalBackend.put = put_on_full_disk


def fail(runner, message='broken'):
    raise RuntimeError(message)


def wait(runner, seconds, flag=None):
    if flag:
        Path(flag).touch()
    time.sleep(seconds)


@HOOKS.register_module(force=True)
class Fault(Hook):
    """Calls this module's function ``do`` once, at hook point ``at``, when ``step`` steps are done."""

    def __init__(self, do, step, at='before_train_iter', rank=0, restart=0, **options):
        self.cue, self.action, self.options = (step, rank, restart), globals()[do], options
        setattr(self, at, self.look)

    def look(self, runner, **_):
        if self.cue == (runner.iter, runner.rank, job_env.restarts):
            self.cue = None
            self.action(runner, **self.options)


def fault(do, step, **options):
    return dict(type='Fault', do=do, step=step, **options)


def with_faults(config, *faults):
    return config | dict(custom_hooks=[*config.get('custom_hooks', ()), *faults])


@MODELS.register_module(force=True)
class FragileNet(ToyNet):
    """``spoil`` says what goes wrong in the next step."""

    spoil = None

    def __init__(self, spare=False):
        super().__init__()
        self.spare = torch.nn.Linear(1, 1) if spare else None
        self.register_buffer('calls', torch.zeros(()))

    def forward(self, inputs, number, mode='tensor'):
        spoil, self.spoil = self.spoil, None
        self.calls = self.calls + 1  # A new tensor, unlike BatchNorm's buffers.
        scale = dict(pixels=float('nan'), variance=1e25).get(spoil, 1)
        outputs = super().forward([scale * image for image in inputs], number, mode)
        if mode != 'loss':
            return outputs
        main = outputs['loss']
        extra = main.detach() * 0 + (float('inf') if spoil == 'term' else 0)
        if spoil == 'gradient':
            extra = (main * 0).sqrt()
        if spoil == 'use_spare':
            extra = self.spare(torch.ones(1))
        return dict(loss_main=main, loss_extra=extra, accuracy=torch.tensor(float('nan')))


def spoil(runner, how):
    (runner.model.module if is_model_wrapper(runner.model) else runner.model).spoil = how
