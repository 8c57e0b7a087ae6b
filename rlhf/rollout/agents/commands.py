"""An agent that is a program, in any language. It reads the record from its input, and prints the reward last."""

import asyncio
import os
import shutil
import signal
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import psutil
from pydantic_core import to_json

from rlhf.data.templates.call_forms import literal
from rlhf.errors import InputError, brief, excerpt
from rlhf.resources import lack_of_descriptors
from rlhf.rollout.agents.base import Agent, AgentFailed, Task
from rlhf.rollout.agents.requests import MODEL
from rlhf.types import Json

_KEPT_BYTES = 1 << 16  # of each stream's end
# It leads the command's process group, and kills that when its input closes, even if the run was itself killed.
_KEEPER = ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -KILL 0"]


class CommandAgent(Agent):
    def __init__(self, command: Sequence[str]) -> None:
        if not shutil.which(command[0]):
            raise InputError(f"`agent.command`: there is no program `{command[0]}`. Install it, or give its path.")
        self.command, self.folder = command, os.getcwd()

    async def run(self, task: Task) -> Json:
        variables = {"OPENAI_BASE_URL": task.base_url, "OPENAI_API_KEY": task.api_key, "OPENAI_MODEL": MODEL}
        # Older clients read the first. Without the second, openai-agents would upload each conversation to OpenAI.
        variables |= {"OPENAI_API_BASE": task.base_url, "OPENAI_AGENTS_DISABLE_TRACING": "1"}
        try:
            with subprocess.Popen(_KEEPER, stdin=subprocess.PIPE, process_group=0) as keeper:
                status, stdout, stderr = await self._run(task, variables, keeper.pid)
        except OSError as error:
            if lack_of_descriptors(error):
                raise
            raise AgentFailed(f"it could not be started ({brief(error)})") from error
        if status:
            raise AgentFailed(f"it exited with status {status}: {excerpt(stderr.strip()[-400:], 400)!r}")
        line = stdout.strip().rpartition("\n")[2].strip()
        return literal(line) if line else None

    @asynccontextmanager
    async def batch(self, base_url: str) -> AsyncIterator[None]:
        try:
            yield
        finally:  # a child that left its process group still has the address in its environment
            for process in psutil.process_iter():
                with suppress(psutil.Error):
                    if process.environ().get("OPENAI_BASE_URL") == base_url:
                        process.kill()

    async def _run(self, task: Task, variables: dict[str, str], group: int) -> tuple[int | None, str, str]:
        transport, output = await asyncio.get_running_loop().subprocess_exec(
            _Output, *self.command, env=os.environ | variables, cwd=self.folder, process_group=group
        )
        try:
            stdin = transport.get_pipe_transport(0)
            assert isinstance(stdin, asyncio.WriteTransport)
            stdin.write(to_json(task.values, inf_nan_mode="null", fallback=str) + b"\n")
            stdin.close()
            await output.exited.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
            with suppress(TimeoutError):
                await asyncio.wait_for(output.closed.wait(), 1)
            transport.close()
        return transport.get_returncode(), output.text(1), output.text(2)


class _Output(asyncio.SubprocessProtocol):
    """Unlike `Process.communicate`, it has bounded memory, and does not wait for a child that holds a pipe open."""

    def __init__(self) -> None:
        self.exited, self.closed, self._ends = asyncio.Event(), asyncio.Event(), {1: b"", 2: b""}

    def text(self, descriptor: int) -> str:
        return self._ends[descriptor].decode(errors="replace")

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._ends[fd] = (self._ends[fd] + data)[-_KEPT_BYTES:]

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
