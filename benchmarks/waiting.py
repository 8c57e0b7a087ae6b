"""Times what waiting costs: episodes with a slow environment, and a slow reward with `rl.staleness`.

python benchmarks/waiting.py [episodes] [staleness]
"""

import logging
import statistics
import sys
import tempfile
import time
from unittest import mock

import rlhf
from rlhf.models import packed_model
from rlhf.rollout import collector

EPISODES, TURNS, SLEEP = 64, 4, 0.5
ITERATIONS = 12


def iterations(*configs, **arguments):
    """The metrics of each, after the first two."""
    with tempfile.TemporaryDirectory() as folder:
        own = {"output_dir": folder, "train": {"eval_size": 1}}
        return rlhf.train(["sentiment_demo", *configs, own], **arguments).metrics[3:]


def median(rows, key):
    return statistics.median(row[key] for row in rows)


class Slow:
    def __init__(self, seconds):
        self.seconds = seconds

    def reset(self):
        pass

    def step(self, reply):
        time.sleep(self.seconds)
        return " And then?", len(reply) / 100, False


def episodes():
    run_body, roll_out, read, counts = packed_model.run_body, collector.roll_out, [], []

    def counted(*arguments):
        read.clear()
        with mock.patch.object(packed_model, "run_body", lambda *a: read.append(len(a[1])) or run_body(*a)):
            transcripts, idle = roll_out(*arguments)
        counts.append((sum(read), sum(len(transcript.tokens) - 1 for transcript in transcripts)))
        return transcripts, idle

    for seconds in (0, SLEEP):
        settings = {
            "rl": {"iterations": 5, "rollouts": EPISODES},
            "sampling": {"max_new_tokens": 8, "max_turns": TURNS},
            "environment_args": {"seconds": seconds},
        }
        with mock.patch.object(collector, "roll_out", counted):
            rows = iterations(settings, environment=Slow)
        turns, total, idle = (
            median(rows, k) for k in ("episodes/turns", "time/rollout_generate", "time/rollout_tools")
        )
        print(f"{EPISODES} episodes of {turns:g} turns, {seconds} s a step: sampled in {total:.2f} s, {idle:.2f} idle.")
    print("The model read {:,} tokens of the {:,} in the episodes.".format(*map(sum, zip(*counts, strict=True))))


def staleness():
    def seconds(delay, ahead):
        def slow(outputs):
            time.sleep(delay)
            return [len(text) / 100 for text in outputs]

        rows = iterations({"rl": {"iterations": ITERATIONS, "staleness": ahead}}, rewards=slow)
        return statistics.mean(row["time/iteration"] for row in rows[:-1])  # the last samples nothing

    rest = seconds(0, 0)
    in_turn, overlapped = seconds(rest, 0), seconds(rest, 1)
    print(
        f"An iteration takes {rest:.2f} s. With a reward that takes as long again, it takes {in_turn:.2f} s, and with "
        f"`rl.staleness: 1` {overlapped:.2f} s: {in_turn / overlapped:.2f} times the throughput."
    )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for name in sys.argv[1:] or ["episodes", "staleness"]:
        {"episodes": episodes, "staleness": staleness}[name]()
