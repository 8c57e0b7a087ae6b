"""Measures each rank's peak memory while it loads, and how long training pauses for a save, on two ranks.

python benchmarks/sharding.py [ENGINE...] [--model NAME] [--code FOLDER_OF_ANOTHER_VERSION]
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENGINES = {
    "zero2": ("accelerate_config.yaml", {}),
    "zero3": ("zero3.yaml", {}),
    "fsdp2": ("fsdp2.yaml", {}),
    "pipeline": ("ddp.yaml", {"pipeline": {"stages": 2, "micro_batches": 2}}),
}


def rank(config):
    """Stops before the last save, which has no training to overlap."""
    import rlhf
    from rlhf.training import loop
    from rlhf.training.checkpoints.snapshots import Snapshots

    found, assemble, save = {}, loop.Loop.run, Snapshots.save

    def loaded(self):
        found["GiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        return assemble(self)

    def timed(self, *arguments, **options):
        if "pause" in found:
            start = time.perf_counter()
            getattr(self, "wait", int)()
            found["wait"] = time.perf_counter() - start
            Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(found))
            sys.exit()
        start = time.perf_counter()
        save(self, *arguments, **options)
        found["pause"] = time.perf_counter() - start

    loop.Loop.run, Snapshots.save = loaded, timed
    rlhf.train(json.loads(config), trainer="sft", prompts=[{"text": f"{n} is a number."} for n in range(100)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=list(ENGINES))
    parser.add_argument("--model", default="EleutherAI/pythia-410m")
    parser.add_argument("--code", type=lambda text: Path(text).resolve(), default=ROOT)
    options = parser.parse_args()
    for engine in options.engines:
        launcher, settings = ENGINES[engine]
        config = settings | {
            "model": {"name": options.model, "precision": "fp32"},
            "train": {"batch_size": 4, "max_steps": 8, "checkpoint_every": 4, "eval_every": 0, "eval_size": 2},
        }
        command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", f"configs/{launcher}"]
        command += ["--num_processes", "2", __file__, "--rank", json.dumps(config)]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "configs").symlink_to(options.code / "configs")
            variables = os.environ | {"PYTHONPATH": str(options.code), "OMP_NUM_THREADS": "1"}
            done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
            if len(ranks := [json.loads(path.read_text()) for path in Path(folder).glob("rank*.json")]) < 2:
                sys.exit(f"{engine} failed:\n{done.stderr[-3000:]}")
        memory, pause, wait = (max(each[key] for each in ranks) for key in ("GiB", "pause", "wait"))
        print(
            f"{engine}: {memory:.2f} GiB at most before the first step. A save holds training up for {pause:.1f} s, "
            f"and four steps later the next waits {wait:.1f} s for it.",
            flush=True,
        )


if __name__ == "__main__":
    rank(sys.argv[2]) if sys.argv[1:2] == ["--rank"] else main()
