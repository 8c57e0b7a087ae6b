"""The things that flow through a run: records, tokens, prompts and metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]
Metrics = dict[str, float]
Purpose = Literal["sft", "rm", "rl"]


class Message(TypedDict):
    role: str
    content: str


@dataclass
class Record:
    """One item of a data set, whatever layout it came in."""

    messages: list[Message]
    replies: list[str] = field(default_factory=list)  # best first
    columns: dict[str, Any] = field(default_factory=dict)
    plain: bool = False  # the source held a string, not a conversation

    @property
    def opening(self) -> str:
        """The first user message, which every thread of a conversation tree shares."""
        return next((message["content"] for message in self.messages if message["role"] == "user"), "")


@dataclass(frozen=True)
class Tokens:
    """A token sequence, and the positions in it that the model is asked to predict."""

    ids: Ints
    targets: Ints

    @classmethod
    def of(cls, prompt: Sequence[int], response: Sequence[int] = ()) -> Self:
        ids = np.array([*prompt, *response], dtype=np.int32)
        return cls(ids, np.arange(len(prompt), len(ids), dtype=np.int32))

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Ranking:
    """One conversation with each of its replies, best first."""

    replies: list[Tokens]
    reply_characters: list[int]

    def __len__(self) -> int:
        return sum(map(len, self.replies))


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    record: Record

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def text(self) -> str:
        return "\n\n".join(message["content"] for message in self.record.messages)


@dataclass
class Evaluation:
    metrics: Metrics
    merit: float | None  # higher is better; it picks the best checkpoint
    samples: list[dict[str, Any]] = field(default_factory=list)
