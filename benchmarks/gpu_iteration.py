"""Times whole GRPO iterations on a GPU, for a random model in a Qwen3's shape, with no `memory` key set.

python benchmarks/gpu_iteration.py 0.6B [--iterations 3] [--set sampling.top_p=0.9 ...]
"""

import argparse
import json
import tempfile
import time
from contextlib import suppress

import torch

import rlhf
from rlhf.backends import default_device
from rlhf.selftest.workload import QWEN3, byte_tokenizer

SHOWN = ("time/", "throughput/tokens", "policy/sampler_drift", "policy/clipfrac", "rollout/length")


class Done(BaseException):
    """Ends the run before it writes a checkpoint and an export, which are not what is timed."""


def digits(outputs):
    return [output.count("7") / max(1, len(output)) for output in outputs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=[load.name for load in QWEN3])
    parser.add_argument("--iterations", type=int, default=3)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=JSON")
    options, start = parser.parse_args(), time.perf_counter()
    (load,) = (load for load in QWEN3 if load.name == options.shape)

    def report(event):
        row = {name: round(value, 4) for name, value in event.metrics.items() if name.startswith(SHOWN)}
        row |= {"peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1)}
        print(json.dumps({"iteration": event.iteration, "at": round(time.perf_counter() - start, 1)} | row), flush=True)
        if event.iteration == options.iterations:
            raise Done

    with tempfile.TemporaryDirectory() as folder:
        load.model(default_device(), torch.bfloat16).save_pretrained(f"{folder}/model")
        byte_tokenizer(load.vocabulary).save_pretrained(f"{folder}/model")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        print(f"The model was written after {time.perf_counter() - start:.0f} s.", flush=True)
        start = time.perf_counter()
        config = {
            "output_dir": f"{folder}/run",
            "model": {"name": f"{folder}/model"},
            "rl": {"iterations": options.iterations + 1},
            "evaluation": {"max_new_tokens": 8},
            "train": {"keep_best": False},
        }
        overrides = {key: json.loads(value) for key, _, value in (pair.partition("=") for pair in options.set)}
        prompts = [{"prompt": prompt} for prompt in load.prompts(400)]
        with suppress(Done):
            rlhf.train([load.settings, config], overrides=overrides, prompts=prompts, rewards=digits, callbacks=report)


if __name__ == "__main__":
    main()
