"""Times what waiting costs: episodes with a slow environment or agent, and a slow reward with `rl.staleness`.

python benchmarks/waiting.py [episodes] [agents] [staleness]
"""

import logging
import statistics
import sys
import tempfile
import time
from unittest import mock

import rlhf
from rlhf.models.forward import packed_model
from rlhf.rollout import collector

EPISODES, TURNS, SLEEP = 64, 4, 0.5
AGENTS, ITERATIONS = 256, 8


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
        counts.append((sum(read), sum(len(transcript.segments[0].tokens) - 1 for transcript in transcripts)))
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


def agents():
    from openai import OpenAI

    for seconds in (0, 1):

        def agent(base_url, api_key, messages, seconds=seconds):
            client = OpenAI(base_url=base_url, api_key=api_key)
            for turn in range(TURNS):
                time.sleep(seconds if turn else 0)
                reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message
                messages += [reply, {"role": "user", "content": "And then?"}]
            return len(reply.content) / 100

        settings = {"rl": {"iterations": 5, "rollouts": AGENTS, "epochs": 1}, "sampling": {"max_new_tokens": 8}}
        rows = iterations(settings, agent=agent, rewards=[])
        turns, total = (median(rows, key) for key in ("episodes/turns", "time/rollout_generate"))
        print(f"{AGENTS} agents of {turns:g} calls, {seconds} s between calls: sampled in {total:.2f} s.")


def staleness():
    """With one epoch, the trainer's own pass over stale samples is a larger part of an iteration."""

    def seconds(epochs, delay, ahead):
        def slow(outputs):
            time.sleep(delay if len(outputs) > 4 else 0)  # not in the trial or an evaluation
            return [len(text) / 100 for text in outputs]

        rows = iterations({"rl": {"iterations": ITERATIONS, "epochs": epochs, "staleness": ahead}}, rewards=slow)
        return median(rows[:-1], "time/iteration")  # the last samples nothing

    for epochs in (4, 1):
        rest = seconds(epochs, 0, 0)
        in_turn, overlapped = seconds(epochs, rest, 0), seconds(epochs, rest, 1)
        print(
            f"An iteration of {epochs} epochs takes {rest:.2f} s. With a reward that takes as long again, it takes "
            f"{in_turn:.2f} s, and with `rl.staleness: 1` {overlapped:.2f} s: {in_turn / overlapped:.2f} times as fast."
        )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for name in sys.argv[1:] or ["episodes", "agents", "staleness"]:
        {"episodes": episodes, "agents": agents, "staleness": staleness}[name]()
