"""Runs a function as the ranks of a real job, which cannot outlive its time limit."""

import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from unittest import mock

import psutil

from mmext.dist.env import free_port

from .runs import skip_mmengines_waits

ROOT = Path(__file__).parents[2]

# Ranks fork from a clean process that has paid for the imports once. CUDA bears no fork.
context = multiprocessing.get_context('spawn' if 'MMEXT_TEST_GPU' in os.environ else 'forkserver')
context.set_forkserver_preload(['tests.support.preload'])


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(('127.0.0.1', port)) == 0


def _take_a_device():
    """Returns the backend. NCCL refuses ranks that share a GPU."""
    import torch

    if not (gpus := torch.cuda.device_count()):
        return 'gloo'
    skip_mmengines_waits()
    torch.cuda.set_device(gpu := int(os.environ['LOCAL_RANK']) % gpus)
    os.environ['LOCAL_RANK'] = str(gpu)
    return 'nccl' if gpus >= int(os.environ['WORLD_SIZE']) else 'gloo'


def _rank_main(function, args, env, result_file):
    import torch.distributed as dist

    os.setsid()
    os.environ.update(env)
    result_file.with_suffix(f'.{os.getpid()}').touch()
    try:
        if env['RANK'] != '0':  # torch would try again only after a second.
            wait_until(lambda: _is_listening(int(env['MASTER_PORT'])))
        if env['WORLD_SIZE'] != '1':
            dist.init_process_group(_take_a_device(), timeout=timedelta(seconds=60))
            # A rank that ends its group at once would break another that is still connecting.
            result_file.with_suffix('.up').touch()
            wait_until(lambda: len([*result_file.parent.glob('*.up')]) == int(env['WORLD_SIZE']))
        outcome = (True, function(int(env['RANK']), *args))
    except Exception:
        outcome = (False, traceback.format_exc())
    partial = result_file.with_suffix('.part')
    partial.write_bytes(pickle.dumps(outcome))
    partial.rename(result_file)
    # Rank 0 hosts the store, so it stays until the others are done.
    deadline = time.monotonic() + 20
    while env['RANK'] == '0' and outcome[0] and time.monotonic() < deadline:
        files = list(result_file.parent.iterdir())
        dead = (
            f for f in files if f.suffix[1:].isdigit() and not psutil.pid_exists(int(f.suffix[1:]))
        )
        ended = {f.stem for f in (*dead, *result_file.parent.glob('*.result'))}
        if len(ended) == int(env['WORLD_SIZE']):
            break
        time.sleep(0.02)


class Job:
    def __init__(self, processes, files):
        self.processes, self._files = processes, files

    def outcomes(self, timeout=90):
        """For each rank, whether it returned, and its result or traceback. None if it died."""
        wait_until(lambda: not any(p.is_alive() for p in self.processes), timeout)
        return [pickle.loads(f.read_bytes()) if f.exists() else None for f in self._files]


@contextmanager
def started(function, world_size, *args, machines=1):
    local_size = world_size // machines
    shared = dict(
        WORLD_SIZE=world_size,
        LOCAL_WORLD_SIZE=local_size,
        GROUP_WORLD_SIZE=machines,
        MASTER_ADDR='127.0.0.1',
        MASTER_PORT=free_port(),
    )
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f'{rank}.result') for rank in range(world_size)]
        processes = []
        try:
            for rank, file in enumerate(files):
                env = {**shared, 'RANK': rank, 'LOCAL_RANK': rank % local_size}
                env = {name: str(value) for name, value in env.items()}
                processes.append(
                    context.Process(target=_rank_main, args=(function, args, env, file))
                )
                processes[-1].start()
            yield Job(processes, files)
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join(10)


def run_ranks(function, world_size, *args, machines=1, timeout=90):
    """What ``function(rank, *args)`` returns on each rank."""
    with started(function, world_size, *args, machines=machines) as job:
        outcomes = job.outcomes(timeout)
    failures = [
        outcome[1] if outcome else 'a rank died'
        for outcome in outcomes
        if not outcome or not outcome[0]
    ]
    assert not failures, '\n'.join(failures)
    return [result for _, result in outcomes]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f'timed out after {timeout} s'
        time.sleep(0.02)
    return result


@contextmanager
def as_rank(rank, world_size):
    """For samplers, which only ask who they are: lets one process play 1,024 ranks."""
    with mock.patch.multiple(
        'mmengine.dist.utils',
        get_rank=lambda _=None: rank,
        get_world_size=lambda _=None: world_size,
    ):
        yield


@contextmanager
def command(*words, env=None, cwd=ROOT):
    """A value of None in ``env`` unsets a variable."""
    env = {
        **os.environ,
        'PYTHON': sys.executable,
        'PYTHONPATH': os.pathsep.join(filter(None, [str(ROOT), os.environ.get('PYTHONPATH')])),
        **(env or {}),
    }
    process = subprocess.Popen(
        [str(word) for word in words],
        env={name: str(value) for name, value in env.items() if value is not None},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()  # torchrun passes it on to its ranks.
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def output_of(*words, status=0, **options):
    with command(*words, **options) as process:
        output = process.communicate(timeout=150)[0]
    assert process.returncode == status, output[-6000:]
    return output


def python(code, **options):
    return output_of(sys.executable, '-c', code, **options)
