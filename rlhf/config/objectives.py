"""The values of `rl.algorithm`. Functions are named and not imported, so that a config is checked without numpy."""

from dataclasses import dataclass, field

POLICY_LOSS = "rlhf.algorithms.rl.losses:policy_loss"


@dataclass(frozen=True)
class Objective:
    """Two pure functions, and what they need."""

    title: str
    advantage: str  # from episodes to advantages, as `module:name`
    loss: str = POLICY_LOSS  # from log-probs and advantages to each token's loss
    uses_groups: bool = False  # it compares `rl.group_size` responses to each prompt
    uses_critic: bool = False
    defaults: dict[str, object] = field(default_factory=dict)  # for the `rl` keys that the user leaves unset


def _with_groups(title: str, advantage: str, **defaults: object) -> Objective:
    return Objective(title, f"rlhf.algorithms.rl.advantages:{advantage}", uses_groups=True, defaults=defaults)


OBJECTIVES = {
    "ppo": Objective("PPO", "rlhf.algorithms.rl.advantages:from_critic", uses_critic=True),
    "grpo": _with_groups("GRPO", "from_group_scores"),
    "rloo": _with_groups("RLOO", "from_other_responses"),
    "dapo": _with_groups("DAPO", "from_group_scores", kl_coef=0.0, clip_range_high=0.28, resample=2),
    "dr_grpo": _with_groups("Dr. GRPO", "from_group_mean", kl_coef=0.0, average="constant"),
    "gspo": _with_groups(
        "GSPO",
        "from_group_scores",
        kl_coef=0.0,
        ratio="sequence",
        average="sequence",
        clip_range=3e-4,
        clip_range_high=4e-4,
    ),
    "cispo": _with_groups("CISPO", "from_group_scores", kl_coef=0.0, surrogate="cispo", clip_range_high=4.0),
    "reinforce_pp": Objective("REINFORCE++", "rlhf.algorithms.rl.advantages:from_returns"),
    "distill": Objective("on-policy distillation", "rlhf.algorithms.rl.advantages:from_nothing"),
}


def defaults_of(algorithm: object) -> dict[str, object]:
    return OBJECTIVES[algorithm].defaults if isinstance(algorithm, str) and algorithm in OBJECTIVES else {}
