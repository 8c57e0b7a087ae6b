"""Arranges logged rollouts for the report: by iteration, then by group, from best to worst."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rlhf.errors import InputError, brief
from rlhf.json_lines import rows_of
from rlhf.reporting.traces import Trace, traces_of
from rlhf.types import Json

log = logging.getLogger(__name__)

_PIECE_BYTES = 90  # what a piece of a trace takes on the page, beyond its size in the log


class Passage(NamedTuple):
    css_class: str
    label: str
    text: str
    images: Sequence[str] = ()  # thumbnails


@dataclass
class Response:
    reward: float | None  # None if it was not scored
    parts: dict[str, float]
    finished: bool
    passages: list[Passage]
    ending: str = ""
    trace: Trace | None = None
    earlier: list[list[Passage]] = field(default_factory=list)  # an agent's other conversations
    failure: str = ""
    dataset: str = ""


@dataclass
class Group:
    prompt: list[Passage]  # the messages that all responses share
    responses: list[Response]

    @property
    def mean(self) -> float | None:
        rewards = [response.reward for response in self.responses if response.reward is not None]
        return sum(rewards) / len(rewards) if rewards else None


@dataclass
class Rollouts:
    iterations: dict[int, list[Group]] = field(default_factory=dict)
    stride: int = 1  # one logged iteration in this many is shown

    @property
    def datasets(self) -> list[str]:
        found = (each.dataset for groups in self.iterations.values() for group in groups for each in group.responses)
        return sorted(set(found) - {""})

    @property
    def has_traces(self) -> bool:
        return any(each.trace for groups in self.iterations.values() for group in groups for each in group.responses)


def read_rollouts(path: Path, max_bytes: int) -> Rollouts:
    """Above `max_bytes`, keeps evenly spaced iterations and the last one, so that the page still opens."""
    if not path.is_file():
        return Rollouts()
    rows: dict[int, list[dict[str, Json]]] = {}
    try:
        pieces = sum(len(row["trace"]["ends"]) for row, _ in rows_of(path) if "trace" in row)
        stride = max(1, math.ceil((path.stat().st_size + pieces * _PIECE_BYTES) / max_bytes))
        seen = 0
        for row, _ in rows_of(path):
            if (iteration := int(row["iteration"])) not in rows:
                if seen and (seen - 1) % stride:
                    rows.popitem()
                seen += 1
            rows.setdefault(iteration, []).append(row)
        return Rollouts({iteration: _groups(lines) for iteration, lines in rows.items()}, stride)
    except (InputError, ValueError, LookupError, TypeError, AttributeError) as error:
        log.warning("The report leaves out %s, which has a line that no run wrote (%s).", path, brief(error))
        return Rollouts()


def _groups(rows: list[dict[str, Json]]) -> list[Group]:
    groups = defaultdict(list)
    rows = [row | {"trace": trace} for row, trace in zip(rows, traces_of(rows), strict=True)]
    for row in rows:
        groups[row["group"]].append(row)
    if len(groups) == len(rows):  # with one response to each prompt, as in PPO, each data set is shown as one group
        groups.clear()
        for row in rows:
            groups[row.get("dataset")].append(row)
    return [_group(members) for members in groups.values()]


def _group(rows: list[dict[str, Json]]) -> Group:
    first, shared = rows[0]["messages"], 0
    while all(shared < len(row["messages"]) - 1 and row["messages"][shared] == first[shared] for row in rows):
        shared += 1
    responses = [
        Response(
            None if row["reward"] is None else float(row["reward"]),
            {name: float(value) for name, value in row["parts"].items() if value is not None},
            row["finished"],
            _passages(row["messages"][shared:]),
            row.get("ending", ""),
            row["trace"],
            [_passages(messages) for messages in row.get("earlier", ())],
            row.get("notes", {}).get("agent/error", ""),
            str(row.get("dataset", "")),
        )
        for row in rows
    ]
    responses.sort(key=lambda each: (math.inf if each.reward is None else -each.reward, each.trace is None))
    return Group(_passages(first[:shared]), responses)


def _passages(messages: list[dict[str, Json]]) -> list[Passage]:
    passages = []
    for message in messages:
        role, text = message["role"], message.get("content") or ""
        if role != "assistant":
            passages.append(
                Passage("given", f"{role} {message.get('name') or ''}".strip(), text, message.get("images", ()))
            )
            continue
        # The tags are shown, since format rewards depend on them.
        thought, tag, answer = text.rpartition("</think>")
        if not tag and text.lstrip().startswith("<think>"):
            thought, answer = text, ""
        reasoning = (message.get("reasoning_content"), thought + tag)
        found = [Passage("thought", "reasoning", part) for part in reasoning if part]
        found += [Passage("said", "", answer)] if answer else []
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            found.append(Passage("call", "tool call", f"{name}({json.dumps(arguments, ensure_ascii=False)})"))
        passages += found or [Passage("said", "empty", "")]
    return passages
