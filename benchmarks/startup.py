"""Times a start on much data, with and without the cache, and the refusal of wrong input. Use a quiet machine.

python benchmarks/startup.py gsm8k_test.jsonl [--baseline FOLDER_OF_ANOTHER_VERSION]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

ROOT = Path(__file__).resolve().parents[1]
PLAIN, TEMPLATED = "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds(arguments: str, code: Path = ROOT, status: int = 0) -> float:
    """Of `rlhf check`, which does all that a run does before it loads weights."""
    command, start = [sys.executable, "-m", "rlhf", "check", *arguments.split()], time.perf_counter()
    variables = os.environ | {"PYTHONPATH": str(code), "RLHF_CACHE": "cache"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(f"`rlhf check {arguments}` ended with status {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - start


def write_inputs(data: Path, megabytes: float) -> None:
    rows = [json.loads(line) for line in data.read_text(encoding="utf-8").splitlines()]
    for name, count in [("few", 40), ("many", round(len(rows) * megabytes * 1e6 / data.stat().st_size))]:
        with open(f"{name}.jsonl", "w", encoding="utf-8") as file:
            for number in range(count):
                row = rows[number % len(rows)]
                print(json.dumps(row | {"question": f"{number}. {row['question']}"}), file=file)
    Path("own.py").write_text("def wrong(outputs, absent): ...")
    # The checks read no weights, so a config and a tokenizer make a reward model.
    judge = AutoConfig.from_pretrained(TEMPLATED, architectures=["LlamaForSequenceClassification"], num_labels=1)
    judge.save_pretrained("judge")
    AutoTokenizer.from_pretrained(TEMPLATED).save_pretrained("judge")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).resolve(), help="GSM8K as JSONL; it is repeated")
    parser.add_argument("--baseline", type=lambda text: Path(text).resolve(), help="also time this code's SFT start")
    parser.add_argument("--megabytes", type=float, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs(options.data, options.megabytes)
        rl = f"rl --model.name {PLAIN} --rewards.0.model judge"
        for job in (f"sft --model.name {PLAIN}", f"sft --model.name {TEMPLATED}", rl):
            few, many = (f"{job} --datasets.0.path {name}.jsonl" for name in ("few", "many"))
            shutil.rmtree("cache", ignore_errors=True)
            least = min(seconds(few) for _ in range(2))
            first, second = seconds(many) - least, min(seconds(many) for _ in range(2)) - least
            print(
                f"{job}\n  a few records {least:.1f} s; {options.megabytes:g} MB {first:+.1f} s, again {second:+.1f} s"
            )
            if options.baseline and job != rl:
                before = seconds(many, options.baseline) - min(seconds(few, options.baseline) for _ in range(2))
                print(f"  the baseline {before:+.1f} s, which is {before / first:.2f} times as long")
        start = f"rl --model.name {PLAIN} --rewards.0.function own.py:wrong --datasets.0.path"
        mistakes = {"key": "few.jsonl --rl.epoch 1", "file": "absent.jsonl", "signature": "few.jsonl"}
        for name, rest in mistakes.items():
            print(f"A wrong {name} is refused in {seconds(f'{start} {rest}', status=2):.1f} s.")


if __name__ == "__main__":
    main()
