"""The first process of a sandbox. It starts the program and watches its memory, and all others die with it.

It is run as a script, once for each program, so it imports little.
"""

import marshal
import os
import resource
import site
import sys
import time

STARTED = b"started\n"
OUT_OF_MEMORY = 250  # an exit status
SCRATCH_FOLDERS = ("/tmp", "/dev/shm")
_PROGRAM, _TESTS = "/tmp/program.py", "<tests>"


def main(job_file: int, token_pipe: int, report_pipe: int) -> None:
    with open(job_file, "rb") as file:
        job = marshal.load(file)
    alive, held = os.pipe()
    if child := os.fork():
        for descriptor in (token_pipe, report_pipe, held):
            os.close(descriptor)
        os._exit(_watch(child, job["memory"], alive))
    _restrict(job["user"], job["memory"], job["processes"])
    with open(_PROGRAM, "w", encoding="utf-8") as source:
        source.write(job["code"])
    sys.path += job["packages"]
    site.setquit()
    os.write(report_pipe, STARTED)
    # While the program runs, the token is only on the interpreter's stack, so no variable or file gives it away.
    os.write(report_pipe, (os.read(token_pipe, 64), _run(job.pop("code"), job.pop("tests")))[0])  # type: ignore[func-returns-value]
    if job["has_tests"]:
        os._exit(0)  # a thread that is still running must not hold up the result


def _restrict(user: int | None, memory: int, processes: int) -> None:
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    limits = {resource.RLIMIT_DATA: memory, resource.RLIMIT_FSIZE: memory, resource.RLIMIT_NPROC: processes}
    for kind, most in (limits | {resource.RLIMIT_NOFILE: 256, resource.RLIMIT_CORE: 0}).items():
        resource.setrlimit(kind, (most, most))


def _run(code: str, tests: str | None) -> None:
    """Returns only if the program and then the tests ran to their end."""
    # The two are compiled apart and up front, so that the program can neither swallow the tests nor replace `exec`.
    run, get_pid, process, module = exec, os.getpid, os.getpid(), type(sys)("__main__")
    sys.modules.update(__main__=module, solution=module)  # many data sets' tests import the program by that name
    sys.argv, module.__file__ = [_PROGRAM], _PROGRAM
    try:
        program, checks = compile(code, _PROGRAM, "exec"), compile(tests or "", _TESTS, "exec")
        # Beside tests, a demonstration under `if __name__ == "__main__"` is skipped, as under any test runner.
        for part, module.__name__ in ((program, "__main__" if tests is None else "solution"), (checks, "__main__")):
            run(part, module.__dict__)
    except SystemExit as error:
        if error.code != 0 or not (tests and _is_own_exit(error, tests)):
            raise
    except BaseException as error:
        import traceback

        traceback.print_exception(error.with_traceback(error.__traceback__ and error.__traceback__.tb_next))
        raise SystemExit(1) from None
    if get_pid() != process:
        raise SystemExit  # a fork's result does not count


def _is_own_exit(error: SystemExit, tests: str) -> bool:
    """Whether the tests ended themselves, as `unittest.main()` does, and not through something of the program's."""
    frames, level = [], error.__traceback__
    while level := level and level.tb_next:
        frames.append((level.tb_frame.f_code.co_filename, level.tb_lineno))
    if not frames or frames[0][0] != _TESTS or any(file == _PROGRAM for file, _ in frames):
        return False
    line, *later = tests.rstrip().split("\n")[[number for file, number in frames if file == _TESTS][-1] - 1 :]
    return (frames[-1][0].endswith("/unittest/main.py") and "main(" in line) or (
        not later and line.strip().startswith(("sys.exit(", "exit(", "raise "))
    )


def _watch(child: int, memory: int, alive: int) -> int:
    """Returns the program's exit status. A limit on each process would miss files, shared memory and the sum."""
    import select

    while True:
        if select.select([alive], [], [], 0.02)[0]:  # the pipe closes as the program exits, just before it is reaped
            time.sleep(0.001)
        process, status = os.waitpid(-1, os.WNOHANG)
        if _memory_in_use() > memory:
            return OUT_OF_MEMORY
        if process == child:
            return os.waitstatus_to_exitcode(status) % 256


def _memory_in_use() -> int:
    total = sum((each.f_blocks - each.f_bfree) * each.f_frsize for each in map(os.statvfs, SCRATCH_FOLDERS))
    for process in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{process}/status", "rb") as file:
                total += sum(int(line.split()[1]) << 10 for line in file if line.startswith((b"RssAnon", b"RssShmem")))
        except OSError:  # it has just ended
            continue
    return total


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
