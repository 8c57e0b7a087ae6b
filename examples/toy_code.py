"""SmolLM2 learns to write small functions that pass their tests. Usage: python examples/toy_code.py [SEED]"""

import random
import sys

import rlhf

NAMES = ["compute", "transform", "convert", "adjust", "evaluate", "process", "update", "solve"]
TASKS = {
    "{a} times x, plus {b}": lambda x, a, b: a * x + b,
    "{a} times x, minus {b}": lambda x, a, b: a * x - b,
    "x squared, plus {a}": lambda x, a, b: x * x + a,
    "the remainder of x divided by {a}": lambda x, a, b: x % a,
    "the larger of x and {a}": lambda x, a, b: max(x, a),
    "the smaller of x and {a}": lambda x, a, b: min(x, a),
    "True if x is a multiple of {a}, and otherwise False": lambda x, a, b: x % a == 0,
    "the distance between x and {a}": lambda x, a, b: abs(x - a),
}


def problem(text, function, a, b):
    name = draws.choice(NAMES)
    return {
        "prompt": [{"role": "user", "content": f"Write a Python function `{name}(x)` that returns {text}."}],
        "tests": [f"assert {name}({x}) == {function(x, a, b)}" for x in (1, a - 1, a, 2 * a + 1, 3 * a)],
    }


seed = int(sys.argv[1]) if sys.argv[1:] else 0
draws = random.Random(seed)
# No held-out problem asks for the same function as a training problem, even under another name.
problems = [
    problem(text.format(a=a, b=b), function, a, b)
    for text, function in TASKS.items()
    for a, b in ((a, draws.randrange(2, 30)) for a in range(2, 50))
]
draws.shuffle(problems)
result = rlhf.train(
    {
        "output_dir": f"runs/toy_code_{seed}",
        "overwrite": True,
        "seed": seed,
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "rewards": [{"function": "reward_models.rules:passes_tests"}],
        "rl": {"algorithm": "grpo", "group_size": 8, "iterations": 10, "rollouts": 64},
        "sampling": {"max_new_tokens": 64},
        "train": {"eval_size": 128, "checkpoint_every": 0},
    },
    prompts=problems[128:],
    eval_prompts=problems[:128],
)
print(f"Held-out pass rate: {result.metrics[0]['reward/mean']:.2f} -> {result.metrics[-1]['reward/mean']:.2f}")
