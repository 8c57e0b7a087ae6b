"""The work that both sides do. This file is read from both environments, so it imports only the standard library."""

from dataclasses import dataclass

POLICY = "EleutherAI/pythia-70m"
SCORER = "EleutherAI/pythia-14m"
MAX_PROMPT_TOKENS = 256
KL_COEF = 0.05
LEARNING_RATE = 1e-5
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


RL = {
    "short": Workload("short", rollouts=64, batch=16, new_tokens=32),
    "chat": Workload("chat", rollouts=32, batch=8, new_tokens=64),
    "varied": Workload("short", rollouts=32, batch=8, new_tokens=64, stop="."),
    "grpo-short": Workload("short", rollouts=64, batch=16, new_tokens=32, epochs=1, group=8),
    "grpo-chat": Workload("chat", rollouts=32, batch=8, new_tokens=64, epochs=1, group=8),
}
