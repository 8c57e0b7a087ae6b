"""What a run tells a reward when it builds that reward's scorer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from rlhf.config.rewards import RewardSettings
from rlhf.data.templates.chat import ChatFormat
from rlhf.types import Json


@dataclass(frozen=True)
class RewardContext:
    name: str  # of this reward, in the metrics
    chat: ChatFormat  # the policy's
    columns: Collection[str]  # of the data
    functions: Mapping[str, Callable[..., Json]]  # those passed in Python, by their placeholder names
    has_environment: bool
    all_rewards: Sequence[RewardSettings]
