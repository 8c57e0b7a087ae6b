"""SmolLM2 learns when to use a calculator. Usage: python examples/calculator.py [SEED] [--agent]

Its own chat template has no tools, so it gets one that does. A short SFT then shows it two ways to multiply: by a
call, in 3 of 10 examples, and from memory, which it cannot do. RL has to find out which of them pays.
With --agent, the same calculator is trained as an agent on the OpenAI client, and not under `tools`.
"""

import argparse
import random
from pathlib import Path

from calculator_tool import calculator
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

import rlhf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | map(attribute='function') | list | tojson }}<|im_end|>\n"
    "{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "<call>{{ call.function.name }} {{ call.function.arguments | tojson }}</call>"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def question(a, b):
    return {"role": "user", "content": f"What is {a} times {b}?"}


def demonstration(a, b, calls):
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": f"{a} * {b}"}}}
    steps = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(a * b)}] if calls else []
    messages = [question(a, b), *steps, {"role": "assistant", "content": f"It is {a * b}."}]
    return {"messages": messages, "tools": [get_json_schema(calculator)]}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("seed", type=int, nargs="?", default=0)
parser.add_argument("--agent", action="store_true")
options = parser.parse_args()
seed = options.seed
pairs = random.Random(seed).sample([(a, b) for a in range(100, 1000) for b in range(a, 1000)], 1000)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.chat_template = TEMPLATE
common = {"seed": seed, "overwrite": True, "train": {"batch_size": 16, "eval_every": 0, "checkpoint_every": 0}}

shown = rlhf.train(
    [common, {"output_dir": f"runs/calculator_{seed}/sft", "model": {"name": MODEL}}],
    trainer="sft",
    overrides={"optimizer": {"lr": 1e-4, "schedule": "linear"}},
    prompts=[demonstration(a, b, calls=index % 10 < 3) for index, (a, b) in enumerate(pairs[:340])],
    tokenizer=tokenizer,
)
problems = [{"prompt": [question(a, b)], "answer": a * b} for a, b in pairs[340:]]
result = rlhf.train(
    [common, {"output_dir": f"runs/calculator_{seed}/rl", "model": {"name": str(shown.run_dir)}}],
    overrides={
        "rl": {"algorithm": "grpo", "group_size": 8, "iterations": 6, "rollouts": 32, "epochs": 1, "kl_coef": 0},
        "sampling": {"max_new_tokens": 32, "max_turns": 2},
        "optimizer.lr": 1e-5,
        "train.eval_size": 128,
    },
    prompts=problems[128:],
    eval_prompts=problems[:128],
    rewards={"function": "reward_models.rules:final_answer"},
    **{"agent": f"{Path(__file__).with_name('calculator_agent.py')}:run"} if options.agent else {"tools": [calculator]},
)
print(f"Held-out accuracy: {result.metrics[0]['reward/mean']:.2f} -> {result.metrics[-1]['reward/mean']:.2f}")
