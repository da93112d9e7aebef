"""Runs a Python command line in a fork of the server that has paid for the imports.

The processes, their signals and torchrun are real. Only the start of each interpreter is left out,
so a test of that start needs ``ranks.command``.
"""

import json
import os
import runpy
import signal
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

from .ranks import ROOT, context


def _run(words):
    """What ``python WORDS`` does. Returns the exit status."""
    words = [word for word in words if word != '-u']
    try:
        if words[0] == '-m':
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name='__main__', alter_sys=True)
        else:
            sys.argv = words
            runpy.run_path(words[0], run_name='__main__')
    except SystemExit as end:
        return end.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


class _Process:
    """As much of ``subprocess.Popen`` as torchrun and the tests use. A subclass gives ``poll``."""

    returncode = None

    def wait(self, timeout=None):
        deadline = time.monotonic() + (150 if timeout is None else timeout)
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired('a forked command', timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class _Rank(_Process):
    def __init__(self, args, env):
        import torch

        from mmext.dist.signals import STOP_SIGNALS, stop_request

        # A new interpreter would have none of the launcher's handlers, but would have its mask.
        handlers, stop_request._handlers = stop_request._handlers, {}
        sys.stdout.flush()
        if pid := os.fork():
            self.pid, stop_request._handlers = pid, handlers
            return
        if torch.__version__ >= '2.2':  # As torchrun does from then on.
            os.setsid()
        for number in (*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        os.environ.update(env)
        status = _run(args[1:])
        sys.stdout.flush()
        for worker in context.active_children():  # An interpreter ends them as it exits.
            worker.terminate()
        os._exit(status)

    def poll(self):
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode


def _main(words, env, cwd, output):
    from torch.distributed.elastic.multiprocessing.api import SubprocessHandler

    os.setsid()
    os.chdir(cwd)
    os.environ.update({name: str(value) for name, value in env.items()})
    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
    SubprocessHandler._popen = lambda _, args, env: _Rank(args, env)
    sys.exit(_run(words))


class _Command(_Process):
    def __init__(self, process, output):
        self._process, self._output, self.pid = process, output, process.pid

    def poll(self):
        self.returncode = self._process.exitcode
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        return self._output.read_text(), None


@contextmanager
def forked(*words, env=None, cwd=ROOT):
    """``words`` are those after ``python``."""
    with tempfile.NamedTemporaryFile() as output:
        arguments = list(map(str, words)), env or {}, cwd, output.name
        (process := context.Process(target=_main, args=arguments)).start()
        try:
            yield _Command(process, Path(output.name))
        finally:
            process.terminate()  # torchrun passes it on to its ranks.
            process.join(5)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def forked_output(*words, status=0, **options):
    with forked(*words, **options) as process:
        output = process.communicate()[0]
    assert process.returncode == status, f'{output[-6000:]}\nstatus {process.returncode}'
    return output


_CLIENT = """#!{python} -S
import json, os, socket, sys
with socket.socket(socket.AF_UNIX) as line:
    line.connect({address!r})
    line.sendall(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd()]).encode() + b'\\n')
    output, status = json.loads(line.makefile().read())
print(output, end='')
sys.exit(status if status >= 0 else 128 - status)
"""


@contextmanager
def forking_python():
    """The path of a program for a shell script's PYTHON. It passes no signal on to its fork."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            words, env, cwd = json.loads(self.rfile.readline())
            with forked(*words, env=env, cwd=cwd) as process:
                answer = process.communicate()[0], process.returncode
            self.wfile.write(json.dumps(answer).encode())

    with tempfile.TemporaryDirectory() as folder:
        program, address = Path(folder, 'python'), f'{folder}/socket'
        program.write_text(_CLIENT.format(python=sys.executable, address=address))
        program.chmod(0o755)
        with socketserver.ThreadingUnixStreamServer(address, Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            try:
                yield program
            finally:
                server.shutdown()
