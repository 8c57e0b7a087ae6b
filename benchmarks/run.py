"""Runs this toolkit, through its ordinary command, and TRL in turn on the same work. See docs/performance.md."""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import transformers
import workloads

from rlhf.backends import backend_for
from rlhf.config.schema import Dataset
from rlhf.data.parsing.records import Tally, read_records
from rlhf.data.readers.builtin import additions
from rlhf.json_lines import read_lines
from rlhf.models.weights.precision import DTYPES
from rlhf.world import World

HERE = Path(__file__).resolve().parent
SUPERVISED_STEPS = 6
DEVICE = World.join().device


def matmul_peak(name):
    """The best of 30 large matmuls, in TFLOP/s."""
    size = 8192 if DEVICE.type == "cuda" else 2048
    matrix, best = torch.randn(size, size, device=DEVICE).to(DTYPES[name.replace("int16", "fp32")]), float("inf")
    for _ in range(30):
        start = time.perf_counter()
        backend_for(DEVICE).matmul(matrix, matrix.t(), int16=name == "int16")[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best / 1e12


def measured(command):
    """What a command printed, and its peak resident memory in GiB."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        printed = output.read()
    if status:
        sys.exit(f"{command} failed:\n{printed[-3000:]}")
    return printed, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def data_for(name, options, folder):
    """A JSONL file of strings, which both sides tokenize alike. None if it needs data that was not given."""
    kind = workloads.RL[name].prompts if name in workloads.RL else name
    if kind == "sums":
        system = {"role": "system", "content": workloads.CALCULATOR}
        rows = [row | {"prompt": [system, {"role": "user", "content": row["prompt"]}]} for row in additions()]
        (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder / "sums.jsonl"
    if kind == "shapes":
        # Every round has new pictures, so no features are left from an earlier one. The last is for our evaluation.
        count = options.rounds * workloads.RL[name].rollouts // workloads.RL[name].group
        write_data = runpy.run_path(HERE.parent / "examples/count_shapes.py")["write_data"]
        rows = read_lines(Path(write_data(folder / "shapes.jsonl", count + 1)))
        for row in rows:
            row |= {"prompt": [{"role": "user", "content": row["prompt"]}], "answer": str(row.pop("count"))}
        for file, own in {"shapes.jsonl": rows[:-1], "shape.jsonl": rows[-1:]}.items():
            (folder / file).write_text("".join(json.dumps(row) + "\n" for row in own))
        return folder / "shapes.jsonl"
    if kind == "short" or (kind == "chat" and options.chat_prompts):
        return HERE / "prompts_short.jsonl" if kind == "short" else options.chat_prompts
    if not options.oasst:
        return None
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(workloads.POLICY), []
    for record in read_records(Dataset(path=options.oasst), "rl" if kind == "chat" else kind, Tally(name)):
        texts = [message["content"] for message in record.messages]
        replies = {
            "chat": {},
            "sft": {"completion": texts[-1]},
            "rm": dict(zip(["chosen", "rejected"], record.replies, strict=False)),
        }[kind]
        row = {"prompt": "\n\n".join(texts[: -1 if kind == "sft" else None]) + "\n\n"} | replies
        # The two sides cut long examples differently, so none is long enough to be cut.
        if all(
            len(tokenizer(row["prompt"] + reply)["input_ids"]) < workloads.SUPERVISED_TOKENS
            for reply in replies.values()
        ):
            rows.append(row)
    count = len(rows) if kind == "chat" else SUPERVISED_STEPS * workloads.SUPERVISED_BATCH
    path = folder / f"{name}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows[:: len(rows) // count][:count]))
    return path


def ours(name, data, scorer, precision, options, folder):
    config = {
        "output_dir": str(folder / "run"),
        "overwrite": True,
        "model": {"name": workloads.POLICY, "precision": precision, "chat_format": "raw"},
        "datasets": [{"path": str(data), "use": "train"}],
        "train": {"batch_size": workloads.SUPERVISED_BATCH, "eval_size": 1, "eval_every": 0, "checkpoint_every": 0},
        "optimizer": {"lr": workloads.LEARNING_RATE, "head_lr": None},  # TRL has one rate
    }
    if work := workloads.RL.get(name):
        length = {"stop": [work.stop]} if work.stop else {"min_new_tokens": work.new_tokens}
        config["train"]["batch_size"] = work.batch
        config["rewards"] = [{"model": scorer}]
        config["sampling"] = {
            "max_prompt_tokens": workloads.MAX_PROMPT_TOKENS,
            "max_new_tokens": work.new_tokens,
            **length,
        }
        config["rl"] = {
            "iterations": options.rounds,
            "rollouts": work.rollouts,
            "epochs": work.epochs,
            "kl_coef": workloads.KL_COEF,
            **({"algorithm": "grpo", "group_size": work.group} if work.group else {"lam": 0.95}),
        }
    if work and work.chat_model:
        config["model"] = {
            "name": work.chat_model,
            "precision": precision,
            "lora": workloads.LORA if work.lora else None,
        }
        config["rewards"] = [{"function": f"{workloads.__file__}:has_answer"}]
        config["sampling"]["min_new_tokens"] = config["rl"]["kl_coef"] = 0
    if work and work.prompts == "shapes":
        config["model"]["image_options"] = workloads.IMAGE_OPTIONS
        config["datasets"].append({"path": str(folder / "shape.jsonl"), "use": "eval"})
    (folder / "config.yaml").write_text(json.dumps(config))
    printed, memory = measured(
        [sys.executable, "-m", "rlhf", "rl" if work else name, "--configs", folder / "config.yaml", *options.flags]
    )
    metrics = [row for row in read_lines(folder / "run/metrics.jsonl") if row["step"]]
    rows = [
        {
            "total": row["time/iteration"],
            "update": row["time/update"],
            "steps": metrics[0]["step"],
            "tokens/s": row["throughput/tokens_per_second"],
        }
        # FLOPs are counted as if nothing were shared, which overstates them where replies share their prompt.
        | ({} if name == "rm" or (work and work.group) else {"tflops": row["throughput/tflops"]})
        | (
            {"sample": row["time/rollout_generate"], "score": row["time/rollout_score"] + row["time/rollout_reference"]}
            if work
            else {}
        )
        for row in metrics
    ]
    dtype = next((dtype for dtype in ("bf16", "int16") if f"{dtype} matmuls." in printed), "fp32")
    return summary(name, rows, memory) | {"dtype": dtype}


def theirs(name, data, scorer, precision, options):
    python = options.trl_ppo if name in workloads.RL and not workloads.RL[name].group else options.trl_current
    printed, memory = measured([python, HERE / "trl_side.py", name, data, scorer, precision, options.rounds])
    result = json.loads(next(line for line in printed.splitlines() if line.startswith('{"version"')))
    return result["version"], summary(name, result["rows"], memory)


def summary(name, rows, memory):
    """For RL, medians after one warm-up round. For the others, whose batches differ, means over the whole pass."""
    average, rows = (statistics.median, rows[1:]) if name in workloads.RL else (statistics.mean, rows)
    return {key: average(row[key] for row in rows) for key in rows[0]} | {"GiB": memory}


def show(label, result, peaks):
    columns = [
        f"{key} {result[key]:.{2 if key in ('total', 'GiB') else 0 if key in ('steps', 'tokens/s') else 1}f}"
        for key in ("total", "sample", "score", "update", "steps", "tokens/s", "GiB")
        if key in result
    ]
    share = (
        [f"{result['tflops'] / peaks[result['dtype']]:.0%} of the {result['dtype']} peak"] if "tflops" in result else []
    )
    print(f"  {label:18}" + "  ".join(columns + share), flush=True)


def compare(name, data, scorer, peaks, options, folder):
    # Without hardware for bf16, TRL's bf16 is emulated and many times slower. With none for int16 either, auto is fp32.
    their_modes = {"fp32": "fp32"} | ({"auto": "bf16"} if "bf16" in peaks else {})
    modes = ["fp32", "auto"] if len(peaks) > 1 else ["fp32"]
    own, peer = defaultdict(list), defaultdict(list)
    for mode in modes * options.turns:
        own[mode].append(ours(name, data, scorer, mode, options, folder))
        show(f"ours, {mode}", own[mode][-1], peaks)
        if mode in their_modes and not options.alone:
            version, result = theirs(name, data, scorer, their_modes[mode], options)
            peer[mode].append(result)
            show(f"TRL {version}, {their_modes[mode]}", result, peaks)

    def medians(results):
        return [statistics.median(result[key] for result in results) for key in ("total", "GiB")]

    for mode in modes if peer else ():
        seconds, memory = medians(own[mode])
        their_seconds, their_memory = medians(peer[mode]) if mode == "fp32" else min(map(medians, peer.values()))
        print(
            f"  {mode}: {their_seconds / seconds:.2f} times TRL's speed ({seconds:.2f} s to {their_seconds:.2f}), in "
            f"{memory / their_memory:.0%} of its memory ({memory:.2f} GiB to {their_memory:.2f})"
        )


def main():
    data = os.environ.get("RLHF_TEST_DATA")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*workloads.RL, "sft", "rm"])
    parser.add_argument("--rounds", type=int, default=4, help="RL iterations, with the warm-up")
    parser.add_argument("--turns", type=int, default=1, help="runs of each side, in turn, of which the median counts")
    parser.add_argument("--oasst", default=data and f"{data}/oasst_100_trees.jsonl", help="for chat, sft and rm")
    parser.add_argument("--chat-prompts", help="JSONL prompts for chat, in place of those made from --oasst")
    parser.add_argument("--trl-ppo", default=".venv-trl-ppo/bin/python")
    parser.add_argument("--trl-current", default=".venv-trl/bin/python")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="config flags for our side")
    options = parser.parse_args()
    if options.rounds < 2 or options.turns < 1:
        parser.error("--rounds must be at least 2, since the first is a warm-up, and --turns at least 1")

    fast = {name: name in ("fp32", *backend_for(DEVICE).fast_precisions()) for name in ("fp32", "bf16", "int16")}
    peaks = {name: matmul_peak(name) for name in fast if fast[name]}
    print(
        f"{DEVICE.type}, {torch.get_num_threads()} threads. Matmul peak in TFLOP/s:",
        {k: round(v, 3) for k, v in peaks.items()},
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder, scorer = Path(scratch), f"{scratch}/scorer"
        transformers.set_seed(0)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        transformers.AutoModelForSequenceClassification.from_pretrained(
            workloads.SCORER, num_labels=1, pad_token_id=1
        ).save_pretrained(scorer)
        transformers.AutoTokenizer.from_pretrained(workloads.SCORER).save_pretrained(scorer)
        for name in options.workloads:
            if not (path := data_for(name, options, folder)):
                print(f"{name}: not run, since it needs --oasst")
                continue
            print(f"{name} (seconds a round; peak host memory)")
            compare(name, path, scorer, peaks, options, folder)


if __name__ == "__main__":
    main()
