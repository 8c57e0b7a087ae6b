"""One run on two tasks, each with its own columns and reward. See docs/mixing.md."""

import json
import re
import sys
from pathlib import Path

import rlhf
from rlhf.data.readers.builtin import review_openers


def repeats_last_word(outputs, word):
    """The right word alone earns 100, where a right sum earns 1. Each further word dilutes it."""
    replies = (re.findall(r"\w+", output.lower()) for output in outputs)
    return [100 / len(words) if right in words else 0.0 for words, right in zip(replies, word, strict=True)]


def main(folder="runs/two_tasks"):
    words = Path(folder).with_name("words.jsonl")
    words.parent.mkdir(parents=True, exist_ok=True)
    rows = ({"question": f'What is the last word of "{text}"?', "word": text.split()[-1]} for text in review_openers())
    words.write_text("".join(json.dumps(row) + "\n" for row in rows))
    calculator = "You are a calculator. Reply with only the equation and its result."
    config = {
        "output_dir": folder,
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "datasets": [
            {"path": "builtin:additions", "name": "sums", "weight": 3, "rewards": ["correct"], "system": calculator},
            {"path": str(words), "weight": 2, "rewards": ["repeats_last_word"], "system": "Reply with one word."},
        ],
        "sampling": {"max_new_tokens": 16},
        "rl": {"algorithm": "rloo", "group_size": 8, "iterations": 20, "epochs": 1, "kl_coef": 0},
        "train": {"batch_size": 32, "eval_size": 192, "eval_every": 0, "checkpoint_every": 0},
    }
    rewards = [{"function": "reward_models.rules:final_answer", "name": "correct"}, repeats_last_word]
    return rlhf.train(config, rewards=rewards)


if __name__ == "__main__":
    main(*sys.argv[1:])
