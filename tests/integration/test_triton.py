"""Against NVIDIA's real Triton server, on loopback."""

import os
import signal
import time
from contextlib import contextmanager, suppress

import kit
import psutil
import pytest

import rlhf
from reward_models import triton
from rlhf.errors import InputError, RunError

PYTHON = kit.ROOT / ".venv-triton/bin/python"


@contextmanager
def serving(*arguments):
    if not list(kit.ROOT.glob(".venv-triton/lib/*/site-packages/pytriton")):
        pytest.skip("`make test` installs the Triton server, on Linux with Python 3.11 or 3.12")
    port = kit.free_port()
    process = kit.start([PYTHON, "-m", "reward_models.serve", *arguments, "--port", port, "--max-batch-size", 3])

    def stop():
        with suppress(psutil.Error):
            for child in [*psutil.Process(process.pid).children(recursive=True), process]:
                os.kill(child.pid, signal.SIGKILL)

    try:
        for _ in range(3000):
            assert process.poll() is None, process.communicate()[0]
            with suppress(InputError):
                triton.TritonModel(f"127.0.0.1:{port}/model", "logits" if "--reference" in arguments else "rewards", 5)
                break
            time.sleep(0.2)
        yield f"127.0.0.1:{port}/model", stop
    finally:
        stop()
        process.wait()


def test_served_scores_equal_local_ones_and_a_stopped_server_leaves_a_resumable_run(train, recipe, tiny, monkeypatch):
    name = tiny(labels=1, tokens=300)
    monkeypatch.setattr(triton, "_RETRY_SECONDS", (0.1, 0.1))
    local = train(output="local", rewards=[{"model": name}], rl__iterations=3)
    with serving(name) as (address, stop):
        served = {"triton": address, "tokenizer": name}
        scores = [
            [row["reward"] for row in kit.read_lines(run.run_dir / "samples.jsonl")]
            for run in (local, train(output="served", rewards=[served], rl__iterations=3))
        ]
        assert scores[1] == pytest.approx(scores[0], abs=1e-4)
        with pytest.raises(InputError, match="no model ready"):
            train(rewards=[served | {"triton": address + "s"}])
        with pytest.raises(InputError, match="must take input_ids and attention_mask and return logits"):
            train(rl__reference_triton=address)

        calls = iter(range(1, 99))

        def stopper(outputs):
            if next(calls) == 4:
                stop()
            return [0] * len(outputs)

        with pytest.raises(RunError, match=f"The Triton server {address} failed.*kept at iteration 1"):
            rlhf.train(recipe(rl__iterations=3), rewards=[stopper, served])
    rlhf.train(recipe(rl__iterations=3, train__resume=True), rewards=[stopper, {"model": name}])
    assert kit.largest_gap("run", "local") < 1e-3


def test_a_served_reference_gives_the_local_kl(train, tiny):
    local = train(output="local", rl__iterations=3)
    with serving(tiny(), "--reference") as (address, _):
        served = train(rl__reference_triton=address, rl__iterations=3)
    assert abs(local.metrics[-1]["policy/kl"]) > 0.01
    assert [row["policy/kl"] for row in served.metrics[1:]] == pytest.approx(
        [row["policy/kl"] for row in local.metrics[1:]], abs=0.004
    )
