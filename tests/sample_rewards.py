"""Reward functions that the tests name in configs."""

import os
import re
import signal
import time
import zlib

calls = 0


def letters(samples, prompts, outputs):
    return [output.count("e") - 0.01 * len(output) for output in outputs]


def by_first_token(output_ids):
    return [ids[0] / 320 for ids in output_ids]


def is_lost(text, seed):
    return zlib.crc32(f"{seed}{text}".encode()) % 5 == 0


def sometimes_none(outputs, finished, seed=0):
    """Always below 0, so that a None which counted as 0 would be the best."""
    scores = letters(None, None, outputs)
    return [
        None if is_lost(text, seed) else score - 9 + ended
        for text, score, ended in zip(outputs, scores, finished, strict=True)
    ]


def checks_columns(prompts, outputs, echo):
    assert prompts == echo
    return letters(None, prompts, outputs)


def only_on_main(outputs):
    assert os.environ.get("RANK", "0") == "0"
    return [len(output) % 3 for output in outputs]


def needs_answer(samples, answer):
    return [0.0] * len(samples)


def troubled(outputs, trouble=None, on_call=0, on_rank=0):
    """Like `letters`, but for one call. The trial is call 1, the first evaluation 2, and iteration n is n + 2."""
    global calls
    calls += 1
    scores = letters(None, None, outputs)
    if calls < on_call or int(os.environ.get("RANK", 0)) != on_rank or not trouble:
        return scores
    if trouble == "raise":
        raise KeyError("no such thing")
    if trouble == "regex":
        re.fullmatch(r"(a+)+", "a" * 99 + "!")
    if trouble == "native":
        sum(range(10**13))
    if trouble.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, trouble))
    if trouble == "hang" or trouble.startswith("SIG") or (trouble == "stall" and os.path.exists("stall")):
        time.sleep(600)
    return {"nan": [float("nan"), *scores[1:]], "short": scores[1:]}.get(trouble, scores)


def reset():
    global calls
    calls = 0


def low_token(output_ids, below):
    return [float(ids[0] < limit) for ids, limit in zip(output_ids, below, strict=True)]


def high_token(output_ids, above, least=500, pay=100):
    return [least + pay * (ids[0] >= limit) for ids, limit in zip(output_ids, above, strict=True)]


def never(outputs):
    return [None] * len(outputs)
