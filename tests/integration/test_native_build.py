"""How the C++ kernels are built and kept, and what happens when they cannot be."""

import functools
import sys

import kit
import pytest

from rlhf.backends.cpu.native import library

pytestmark = pytest.mark.usefixtures("cpp")


@pytest.fixture
def fresh_library(tmp_path, monkeypatch):
    """Loads as a new process would, with an empty cache and a program that is quick to build."""
    (tmp_path / "answer.cpp").write_text('extern "C" long answer() { return 42; }')
    monkeypatch.setattr(library, "_SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    load = library._library.__wrapped__
    monkeypatch.setattr(library, "_library", functools.cache(load))
    return load


def test_the_kernels_are_built_once_and_again_when_their_source_changes(fresh_library, tmp_path, monkeypatch):
    assert library.call("answer") == 42
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "false")
        assert fresh_library().answer() == 42
    (tmp_path / "answer.cpp").write_text('extern "C" long answer() { return 43; }')
    assert fresh_library().answer() == 43
    assert [path.suffix for path in tmp_path.glob("cache/rlhf/*")] == [".so", ".so"]


def test_hosts_that_share_a_cache_each_get_a_build_for_their_own_cpu(fresh_library, tmp_path, monkeypatch):
    program = '#ifndef __AVX512F__\n#define __AVX512F__ 0\n#endif\nextern "C" long answer() { return __AVX512F__; }'
    (tmp_path / "answer.cpp").write_text(program)
    for vnni in (True, False, True):
        monkeypatch.setattr(library, "cpu_capabilities", {"avx2": True, "fma3": True, "avx512_vnni": vnni}.copy)
        assert fresh_library().answer() == vnni


def test_a_damaged_build_is_replaced(fresh_library, tmp_path):
    program = f"import pathlib, rlhf.backends.cpu.native.library as l; l._SOURCES = pathlib.Path({str(tmp_path)!r})"
    command = [sys.executable, "-c", f"{program}; print(l.call('answer'))"]  # where a crash would show as a status
    fresh_library()
    (built,) = tmp_path.glob("cache/rlhf/*")
    whole = built.read_bytes()
    built.unlink()
    built.write_bytes(whole[: len(whole) // 3])
    assert kit.run(command).split() == ["42"]
    assert built.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_done_without(fresh_library, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    assert fresh_library().answer() == 42
    assert "built for this run only" in caplog.text


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("no-such-compiler", "no-such-compiler"),
        ("g++ -Danswer=1", "error"),
        ("false", "status 1"),
        ("'g++", "quotation"),
    ],
)
def test_a_failed_build_is_explained_and_training_goes_on(fresh_library, compiler, cause, train, monkeypatch, caplog):
    monkeypatch.setenv("CXX", compiler)
    assert train().metrics[-1]["iteration"] == 2
    (warning,) = (record.getMessage() for record in caplog.records if "CPU kernels" in record.getMessage())
    assert cause in warning and "Install g++" in warning


def test_the_switch_skips_the_build(fresh_library, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(library.SWITCH, "1")
    assert fresh_library() is None
    assert not (tmp_path / "cache").exists() and not caplog.text
