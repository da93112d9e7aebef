"""Things that go wrong on cue. Configs name them, so that they reach ranks that a launcher starts."""

import errno
import os
import signal
import time
from functools import partial
from pathlib import Path

import psutil
import torch
from mmengine.fileio import LocalBackend
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.registry import HOOKS, MODELS, TRANSFORMS
from mmengine.utils import apply_to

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


@HOOKS.register_module(force=True)
class WaitOnce(Hook):
    """In the first run of all that comes to that step, as the file ``flag`` tells."""

    def __init__(self, step, rank, flag):
        self.cue, self.flag = (step, rank), Path(flag)

    def before_train_iter(self, runner, **_):
        if self.cue == (runner.iter, runner.rank) and not self.flag.exists():
            wait(runner, 600, self.flag)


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


def with_rate(runner, rate):
    """For this step alone."""
    groups, wrapper = runner.optim_wrapper.optimizer.param_groups, runner.optim_wrapper
    before = [group['lr'] for group in groups]

    def set_rates(rates):
        for group, own in zip(wrapper.optimizer.param_groups, rates, strict=True):
            group['lr'] = own

    set_rates([rate] * len(groups))
    return lambda: set_rates(before)


def _trained_layers(runner):
    layers = (m for m in runner.model.modules() if isinstance(m, torch.nn.Conv2d))
    return [layer for layer in layers if layer.weight.requires_grad]


def with_nan(runner):
    """In what the first layer that is trained gives, however often the step is tried."""
    return _trained_layers(runner)[0].register_forward_hook(lambda *c: c[-1] * torch.nan).remove


def with_loss_times(runner, factor):
    """As on a batch that is far harder than the rest."""

    def weigh(model, inputs, losses):
        return apply_to(losses, torch.is_tensor, lambda term: term * factor)

    return getattr(runner.model, 'module', runner.model).register_forward_hook(weigh).remove


def out_of_memory_once(runner):
    def refuse(*_):
        handle.remove()
        raise torch.cuda.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB.')

    layers = _trained_layers(runner)
    handle = layers[len(layers) // 2].register_forward_hook(refuse)
    return handle.remove


@HOOKS.register_module(force=True)
class InStep(Hook):
    """Calls this module's function ``do`` before that step, and what it returns after it.

    It does so in every run, and again after a rollback.
    """

    priority = 'HIGH'

    def __init__(self, do, step, ranks=(0, 1), **options):
        self.step, self.ranks, self.undo = step, ranks, None
        self.action = partial(globals()[do], **options)

    def before_train_iter(self, runner, **_):
        if runner.iter + 1 == self.step and runner.rank in self.ranks:
            self.undo = self.action(runner)

    def after_train_iter(self, runner, **_):
        if self.undo:
            self.undo = self.undo() and None


def in_step(do, step, **options):
    return dict(type='InStep', do=do, step=step, **options)


@TRANSFORMS.register_module(force=True)
class ShakyDisk:
    """Fails until the Unix time that the file ``until`` holds, and for ever for the samples ``lost``."""

    def __init__(self, until, lost=()):
        self.until, self.lost = Path(until), lost

    def __call__(self, results):
        is_away = self.until.exists() and time.time() < float(self.until.read_text() or 0)
        if is_away or results.get('number', -1) in self.lost:
            raise OSError(errno.ESTALE if is_away else errno.EIO, 'the disk does not answer')
        return results


def outage(runner, until, seconds):
    Path(until).write_text(str(time.time() + seconds))


def fill_log_disk(runner):
    """For this step, the visualizer's files are /dev/full."""
    files = list(Path(runner.log_dir, 'vis_data').glob('*.json'))
    for file in files:
        file.rename(file.with_suffix('.aside'))
        file.symlink_to('/dev/full')
    return lambda: [file.with_suffix('.aside').replace(file) for file in files]
