"""What `forks` can run. The fork server imports this once, so every child starts with the libraries loaded."""

import functools
import gc
import importlib
import json
import os
import sys
from pathlib import Path

import cpuinfo
import kit
from accelerate.commands.launch import launch_command, launch_command_parser

import rlhf
from model_training.cli import main
from reward_models.functions import import_function
from rlhf.models import head
from rlhf.reporting import charts
from rlhf.training.engines.base import LossModule

# What a run imports only once it is under way. DeepSpeed's check of any optimizer imports Muon, and that the compiler.
for module in (
    "rlhf.api",
    "rlhf.jobs.run",
    "rlhf.training.engines.deepspeed",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "torch.utils.cpp_extension",
    "peft",
    "pytest",  # a child imports its parent's main module
):
    importlib.import_module(module)
charts.charts = lambda runs: []
cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # DeepSpeed asks for each optimizer, and it takes a second
cpuinfo.get_cpu_info()
gc.freeze()


def command(*arguments):
    sys.exit(main(arguments))


def launch(*arguments):
    """`accelerate launch`, with torchrun's options for forking the ranks, for which Accelerate has no flags."""
    options = launch_command_parser().parse_args(arguments)
    options.run_path, options.start_method = True, "fork"
    launch_command(options)


def _chunks_of(size, tokens, vocabulary):
    """As small as a real vocabulary makes them, compared with a micro-batch. So the ranks differ in their number."""
    return (slice(start, min(start + size, tokens)) for start in range(0, tokens, size))


def train_each_on_a_simulated_gpu(*jobs):
    simulated = importlib.reload(importlib.import_module("simulated_cuda.device"))  # which reads this rank's number
    zero = importlib.import_module("simulated_cuda.zero")
    zero.load()
    with simulated.simulated_gpu():
        zero.install()
        train_each(*jobs)


def train_with_a_wrong_gelu_on_rank_1(*jobs):
    if os.environ["RANK"] == "1":
        importlib.import_module("rlhf.backends.cpu.layers")._run = lambda inputs, upstream: inputs.clone()
    train_each(*jobs)


def train_each(*jobs, callbacks=()):
    """Runs the jobs in turn, and writes how they ended to outcomes-RANK.json."""
    rank, forward, chunks, outcomes = os.environ["RANK"], LossModule.forward, head.chunks, []
    for trainer, config, nan_on_rank_1, *chunk_tokens in jobs:
        head.chunks = functools.partial(_chunks_of, *chunk_tokens) if any(chunk_tokens) else chunks
        import_function(f"{kit.REWARDS}:reset")()
        spoils = iter([float("nan")] if nan_on_rank_1 and rank == "1" else [])
        LossModule.forward = lambda *arguments, spoils=spoils: forward(*arguments) * next(spoils, 1)
        try:
            rlhf.train(config, trainer=trainer, callbacks=callbacks)
            outcomes.append("done")
        except (rlhf.RunError, rlhf.InputError) as error:
            outcomes.append(str(error))
    Path(f"outcomes-{rank}.json").write_text(json.dumps(outcomes))


def train_with_callback(*jobs):
    """The callback fails in the first job, and stops the second."""
    actions = iter([lambda event: 1 / 0, rlhf.Event.stop])
    train_each(*jobs, callbacks=lambda event: event.iteration == 1 and next(actions)(event))
