"""SmolLM2 learns to find a number in three guesses. Usage: python examples/guessing_game.py [ppo|grpo] [SEED]"""

import re
import sys

import rlhf


class GuessingGame:
    def reset(self, secret):
        self.secret = secret

    def step(self, reply):
        if not (digit := re.search(r"\d", reply)):
            return "Say a number.", 0.0, False
        if (guess := int(digit[0])) == self.secret:
            return "Right.", 1.0, True
        return "Higher." if guess < self.secret else "Lower.", 0.0, False


algorithm, seed = [*sys.argv[1:], *["grpo", "0"][len(sys.argv) - 1 :]]
rules = [
    {"role": "system", "content": "Reply with one number."},
    {"role": "user", "content": "Guess my number from 1 to 5."},
]
games = [{"prompt": rules, "secret": 1 + index % 5} for index in range(100)]
groups = {"group_size": 8} if algorithm == "grpo" else {}
result = rlhf.train(
    {
        "output_dir": f"runs/guessing_game/{algorithm}_{seed}",
        "overwrite": True,
        "seed": int(seed),
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "sampling": {"max_new_tokens": 6, "max_turns": 3},
        "rl": {"algorithm": algorithm, "iterations": 10, "rollouts": 64, "epochs": 1, "kl_coef": 0} | groups,
        "train": {"batch_size": 32, "eval_size": 100, "eval_every": 0, "checkpoint_every": 0},
    },
    prompts=games,
    eval_prompts=games,
    environment=GuessingGame,
)
print(f"Win rate: {result.metrics[0]['reward/mean']:.2f} -> {result.metrics[-1]['reward/mean']:.2f}")
