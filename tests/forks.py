"""Real processes that start in a moment: forks of one server, which has spent the ten seconds that imports take."""

import importlib
import multiprocessing.forkserver
import os
import tempfile
from pathlib import Path
from unittest import mock

import kit

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["forked_programs"])


class Fork:
    """Runs a function of `forked_programs` in the current folder, with more environment variables."""

    def __init__(self, program, *arguments, **variables):
        path = os.pathsep.join([str(Path(__file__).parent), str(kit.ROOT)])
        with mock.patch.dict(os.environ, PYTHONPATH=path, OMP_NUM_THREADS="1"):
            multiprocessing.forkserver.ensure_running()
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        self.process = _CONTEXT.Process(target=_run, args=(program, arguments, environment, self._output.name))
        self.process.start()

    def finish(self, status=0):
        """Waits for the process, checks its exit status, and returns what it printed."""
        self.process.join(900)
        printed = self._output.read()
        assert self.process.exitcode == status, printed[-6000:]
        return printed

    def close(self):
        self.process.kill()
        self.process.join()
        self._output.close()


def _run(program, arguments, environment, output):
    os.environ.clear()
    os.environ.update(environment)
    with open(output, "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    getattr(importlib.import_module("forked_programs"), program)(*arguments)
