"""Starts one sandbox for each program, and enforces its limits on time and output."""

import functools
import json
import marshal
import os
import secrets
import selectors
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from reward_models.sandbox import inside
from rlhf.errors import InputError, brief, excerpt
from rlhf.resources import usable_cores

_NOBODY = 65534
_START_SECONDS = 30
# Not all of /usr, since many images keep the user's project in /usr/src.
_SYSTEM = "/bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/share/zoneinfo /etc/alternatives /etc/ld.so.cache"
_VARIABLES = {
    "PATH": "/usr/bin:/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",  # so that a program's score does not depend on chance
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}

# More programs than cores would make a correct one pass its time limit.
CONCURRENCY = max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
_slots = threading.Semaphore(CONCURRENCY)


class SandboxFault(Exception):
    """The sandbox failed before the program started, which says nothing about the program."""


@dataclass(frozen=True)
class Limits:
    seconds: float = 10
    memory: int = 512 << 20  # in bytes, for all of its processes and files together
    processes: int = 32  # threads count too
    output: int = 1 << 20  # in bytes


@dataclass(frozen=True)
class Result:
    stdout: str
    stderr: str
    status: int
    exceeded: str | None  # the limit at which it was stopped: time, memory or output
    ran_to_end: bool  # it reached the end of its tests, which no output or exit status can show


@functools.cache
def check_sandbox() -> None:
    """Raises `InputError` unless a program runs."""
    try:
        if not (result := run_program("", tests="pass")).ran_to_end:
            raise SandboxFault(f"an empty program failed: {excerpt(result.stderr, 300)}")
    except SandboxFault as fault:
        raise InputError(
            f"A model's code runs only in a sandbox, and none works here ({fault}). It needs Linux and bubblewrap "
            "(apt install bubblewrap), with user namespaces allowed; docs/code.md shows how in a container."
        ) from None


def run_program(code: str, tests: str | None = None, stdin: str = "", limits: Limits = Limits()) -> Result:
    """Runs `code` and then `tests` as one program. When this returns, all of its processes and files are gone."""
    try:
        with _slots, ExitStack() as stack:
            return _run(stack, code.encode(errors="replace").decode(), tests, stdin, limits)
    except OSError as error:
        raise SandboxFault(brief(error)) from error


def _run(stack: ExitStack, code: str, tests: str | None, stdin: str, limits: Limits) -> Result:
    if not (bwrap := shutil.which("bwrap")):
        raise SandboxFault("`bwrap` is not on the PATH")
    user, token = _NOBODY if _is_real_root() else None, secrets.token_hex(16).encode()
    job = {"code": code, "tests": tests, "has_tests": tests is not None, "packages": _packages(), "user": user}
    job_file = _file_with(stack, marshal.dumps(job | {"memory": limits.memory, "processes": limits.processes}))
    (token_in, token_out), (report_in, report_out) = _pipe(stack), _pipe(stack)
    (info_in, info_out), (gate_in, gate_out) = _pipe(stack), _pipe(stack)
    token_out.write(token)
    token_out.close()

    options = [*_isolation(), "--info-fd", str(info_out.fileno())]
    if user:
        options += ["--userns-block-fd", str(gate_in.fileno()), "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    files = [job_file, token_in, report_out]
    script = [_python(), "-S", "-B", "-P", "-u", "/sandbox.py", *(str(file.fileno()) for file in files)]
    process = subprocess.Popen(
        [bwrap, *options, *script],
        stdin=_file_with(stack, stdin.encode(errors="replace")),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=_VARIABLES,
        pass_fds=[file.fileno() for file in (*files, info_out, *([gate_in] if user else []))],
        start_new_session=True,
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    report_out.close()
    info_out.close()
    assert process.stdout and process.stderr
    if not (first := _first_process(info_in)):
        raise SandboxFault(excerpt(process.stderr.read().decode(errors="replace").strip(), 300))
    try:
        if user:
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{first}/{name}").write_text(f"0 0 1\n{user} {user} 1\n")
            gate_out.write(b"go")
        stdout, stderr, report, exceeded = _read([process.stdout, process.stderr, report_in], limits)
    finally:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(first, signal.SIGKILL)  # the kernel then kills every other process in the sandbox
    status, errors = process.wait(), stderr.decode(errors="replace")
    if not report.startswith(inside.STARTED):
        raise SandboxFault(excerpt(errors.strip()[-300:], 300) or "it did not start")
    exceeded = exceeded or ("memory" if status == inside.OUT_OF_MEMORY else None)
    return Result(stdout.decode(errors="replace"), errors, status, exceeded, report.endswith(token) and not exceeded)


def _read(streams: list[IO[bytes]], limits: Limits) -> tuple[bytes, bytes, bytes, str | None]:
    """Reads the output, the errors and the report until they close, or until a limit is passed, which comes last."""
    read = {stream: bytearray() for stream in streams}
    stdout, stderr, report = read.values()
    deadline, exceeded = time.monotonic() + _START_SECONDS, None
    with selectors.DefaultSelector() as selector:
        for stream in streams:
            selector.register(stream, selectors.EVENT_READ, stream)
        while selector.get_map() and not exceeded:
            had_started = bool(report)
            for key, _ in selector.select(deadline - time.monotonic()):
                read[key.data] += (chunk := os.read(key.fd, 1 << 16))
                if not chunk:
                    selector.unregister(key.data)
            if report and not had_started:
                deadline = time.monotonic() + limits.seconds
            if sum(map(len, read.values())) > limits.output:
                exceeded = "output"
            elif selector.get_map() and time.monotonic() > deadline:
                exceeded = "time"
    return bytes(stdout), bytes(stderr), bytes(report), exceeded


def _first_process(info: IO[bytes]) -> int | None:
    """Returns the id of the sandbox's first process, or None if bubblewrap failed to make one."""
    text = b""
    while not text.rstrip().endswith(b"}"):
        if not (chunk := info.read(4096)):
            return None
        text += chunk
    return json.loads(text)["child-pid"]


@functools.cache
def _isolation() -> list[str]:
    options = ["--unshare-all", "--unshare-user", "--as-pid-1", "--die-with-parent", "--new-session"]
    options += ["--cap-drop", "ALL", "--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    for folder in inside.SCRATCH_FOLDERS:
        options += ["--perms", "1777", "--tmpfs", folder]
    libraries = [os.path.dirname(os.path.dirname(os.path.realpath(os.__file__))), *_packages()]
    for path in dict.fromkeys([*_SYSTEM.split(), *libraries, _python()]):
        # bubblewrap would make the folders above a mount private to root.
        options += ["--dir", os.path.dirname(path), "--ro-bind-try", path, path]
    options += ["--ro-bind", inside.__file__, "/sandbox.py", "--remount-ro", "/dev", "--remount-ro", "/"]
    return [*options, "--chdir", "/tmp"]


def _python() -> str:
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def _packages() -> list[str]:
    return [os.path.realpath(folder) for folder in site.getsitepackages() if os.path.isdir(folder)]


@functools.cache
def _is_real_root() -> bool:
    """The kernel does not limit root's processes, so root's programs run as nobody.

    Root in a container that has only one user is an ordinary user outside, and is limited already.
    """
    ranges = (map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines())
    return os.geteuid() == 0 and any(first <= _NOBODY < first + count for first, _, count in ranges)


def _pipe(stack: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    reader, writer = os.pipe()
    return stack.enter_context(open(reader, "rb", 0)), stack.enter_context(open(writer, "wb", 0))


def _file_with(stack: ExitStack, content: bytes) -> IO[bytes]:
    """Returns a file that the sandbox can only read, since it lies outside the limit on memory."""
    file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.write(content)
    file.flush()
    os.fchmod(file.fileno(), 0o444)  # a program may open it again as /dev/stdin
    return stack.enter_context(open(f"/proc/self/fd/{file.fileno()}", "rb"))
