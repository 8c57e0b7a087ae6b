"""What `forks` can run. The fork server imports this once, so every child starts with the libraries loaded."""

import errno
import functools
import gc
import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import kit
from accelerate.commands.launch import launch_command, launch_command_parser
from starving import PLACES, running_out

import rlhf
from model_training.cli import main
from reward_models.functions import import_function
from rlhf.models.layers import head
from rlhf.models.structure import layer_stacks
from rlhf.models.weights import gathered
from rlhf.reporting import charts, reporter
from rlhf.training.checkpoints import writer
from rlhf.training.engines.base import LossModule
from rlhf.training.loop import Loop

# What a run imports only once it is under way. A child also imports its parent's main module, pytest.
LATE_IMPORTS = """rlhf.api rlhf.jobs.run rlhf.jobs.trainers.rl rlhf.jobs.trainers.sft rlhf.backends.cpu
    rlhf.models.families.gpt_neox transformers.models.gpt_neox.modeling_gpt_neox rlhf.training.engines.fsdp
    rlhf.training.engines.pipeline torch.utils.cpp_extension setuptools._distutils.ccompiler peft bitsandbytes pytest"""
for module in LATE_IMPORTS.split():
    importlib.import_module(module)
charts.charts = lambda runs: []
os.fsync = os.fstat  # as in conftest.py
if kit.HAS_DEEPSPEED:
    importlib.import_module("rlhf.training.engines.deepspeed")
    importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # its check of any optimizer imports this
    importlib.import_module("deepspeed.module_inject.auto_ep_layer")
    cpuinfo = importlib.import_module("cpuinfo")
    cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # it asks for each optimizer, which takes a second
    cpuinfo.get_cpu_info()
gc.freeze()
gc.set_threshold(20_000)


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
    if kit.HAS_DEEPSPEED:
        zero.load()
    with simulated.simulated_gpu():
        if kit.HAS_DEEPSPEED:
            zero.install()
        train_each(*jobs)


def train_short_of_memory_on_rank_1(*jobs):
    """Each kind of work fails once in each iteration."""
    step = Loop._train_round

    def starved(loop):
        with running_out(*PLACES if os.environ["RANK"] == "1" else ()):
            step(loop)
        buckets = {weight.grad.untyped_storage().data_ptr() for weight in loop.engine.parameters.values()}
        print(f"The gradients lie in {len(buckets)} buffers.")

    Loop._train_round = starved
    train_each_on_a_simulated_gpu(*jobs)


def train_saving_in_the_background(*jobs):
    """A job whose folder is called `killed` dies in the middle of its second save, once training has gone on."""
    write_file, step, steps = writer.write_file, Loop._train_round, []

    def write_or_die(path, pieces):
        checksum = write_file(path, pieces)
        if "killed" in path.parts and list(path.parent.parent.glob("0*")) and os.environ["RANK"] == "1":
            while len(steps) < 5:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        return checksum

    writer.WORTH_A_THREAD, writer.write_file = 0, write_or_die
    Loop._train_round = lambda loop: steps.append(step(loop))
    train_each(*jobs)


def train_with_a_log_that_fills_up(*jobs):
    """The line of step 2 fails until the loop has looked."""
    append, failures = reporter.append_lines, [OSError(errno.ENOSPC, "No space left")] * 3

    def append_or_fail(path, rows):
        if rows and rows[0]["step"] == 2 and failures:
            raise failures.pop()
        append(path, rows)

    reporter.append_lines = append_or_fail
    train_each(*jobs)


def train_with_no_shared_disk(*jobs):
    if os.environ["RANK"] == "1":
        write_file, writer._holds = writer.write_file, lambda *_: False
        writer.write_file = lambda path, pieces: 1 / 0 if "checkpoints" in path.parts else write_file(path, pieces)
    writer.WORTH_A_THREAD = 0
    train_each(*jobs)


def train_and_note_the_most_that_is_whole(*jobs):
    """Writes to whole-RANK.txt the most blocks that any gathered copy held at once."""
    fill, most = gathered._fill, [0]
    copies, start = [], gathered.GatheredCopy.__init__
    gathered.GatheredCopy.__init__ = lambda self, *arguments: start(self, *arguments) or copies.append(self.model)

    def counted(weights):
        fill(weights)
        for model in copies:
            most.append(sum(bool(next(block.parameters()).numel()) for block in layer_stacks(model)[0]))

    gathered._fill = counted
    train_each(*jobs)
    Path(f"whole-{os.environ['RANK']}.txt").write_text(str(max(most)))


def train_without_the_kernels(*jobs):
    importlib.import_module("rlhf.backends.cpu.native.library")._library = lambda: None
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
