"""The work that both sides do. This file is read from both environments, so it imports only the standard library."""

from dataclasses import dataclass

POLICY = "EleutherAI/pythia-70m"
CHAT_POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOE_POLICY = "ibm-granite/granite-3.1-1b-a400m-instruct"
VISION_POLICY = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_OPTIONS = {"size": {"longest_edge": 512}}  # one tile, as in examples/count_shapes.py
CALCULATOR = "You are a calculator. Reply with only the equation and its result."
SCORER = "EleutherAI/pythia-14m"
MAX_PROMPT_TOKENS = 256
KL_COEF = 0.05
LEARNING_RATE = 1e-5
LORA = {"r": 8, "alpha": 16}
SUPERVISED_BATCH = 8
SUPERVISED_TOKENS = 512


@dataclass(frozen=True)
class Workload:
    prompts: str
    rollouts: int
    batch: int
    new_tokens: int
    stop: str | None = None  # with none, every response has exactly `new_tokens`
    epochs: int = 4
    group: int | None = None  # GRPO's responses to each prompt; with none, the method is PPO
    chat_model: str | None = None  # with one: `has_answer` as the reward, no KL, and responses that end by themselves
    lora: bool = False  # on attention and on the experts


RL = {
    "short": Workload("short", rollouts=64, batch=16, new_tokens=32),
    "chat": Workload("chat", rollouts=32, batch=8, new_tokens=64),
    "varied": Workload("short", rollouts=32, batch=8, new_tokens=64, stop="."),
    "grpo-short": Workload("short", rollouts=64, batch=16, new_tokens=32, epochs=1, group=8),
    "grpo-chat": Workload("chat", rollouts=32, batch=8, new_tokens=64, epochs=1, group=8),
    "grpo-math": Workload("sums", rollouts=64, batch=32, new_tokens=16, epochs=1, group=8, chat_model=CHAT_POLICY),
    "grpo-moe": Workload("sums", 64, 32, 16, epochs=1, group=8, chat_model=MOE_POLICY, lora=True),
    "grpo-images": Workload("shapes", 64, 64, 6, epochs=1, group=8, chat_model=VISION_POLICY),
}


def has_answer(completions, answer, **_):
    """In TRL's form, so that both sides call this same function."""
    return [float(right in reply[0]["content"]) for reply, right in zip(completions, answer, strict=True)]
