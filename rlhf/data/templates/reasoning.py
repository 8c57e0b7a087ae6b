"""The markers that a model puts around its reasoning, and their conversion to `<think>` tags."""

import re
from collections.abc import Collection
from dataclasses import dataclass

OPEN, CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class ReasoningMarks:
    opening: str = OPEN
    closing: str = CLOSE
    next_header: str = ""  # if reasoning is a separate message: the header of the next message
    answer_opening: str = ""  # if the answer has a channel too: the header of that channel

    @property
    def are_tags(self) -> bool:
        return (self.opening, self.closing) == (OPEN, CLOSE)

    def answer_start(self, text: str, in_reasoning: bool = False) -> int:
        """Returns the offset at which the last reasoning block ends, or the end of `text` if it is still open."""
        opened = text.rfind(self.opening)
        if self.are_tags and (closed := text.rfind(CLOSE)) > opened:
            return closed + len(CLOSE)
        if opened < 0 and not in_reasoning:
            return 0
        return len(text) if (closed := text.find(self.closing, opened + 1)) < 0 else closed + len(self.closing)

    def as_tags(self, text: str) -> str:
        thought = rf"(?s){re.escape(self.opening)}(.*?)(?:({re.escape(self.closing)})|\Z)"
        text = re.sub(thought, lambda found: OPEN + found[1].strip("\n") + (CLOSE if found[2] else ""), text)
        headers = [re.escape(header) for header in (self.answer_opening, self.next_header) if header]
        if "<|channel|>" in self.opening:  # harmony's headers may also name a tool and a format
            headers.append(r"(?: ?to=[\w.-]+)?<\|channel\|>.{0,200}?(?:<\|message\|>|\Z)")
        return re.sub("|".join(headers), "", text)


# The markers of models whose template does not render reasoning, keyed by a token that identifies each.
_KNOWN = {
    "[/THINK]": ReasoningMarks("[THINK]", "[/THINK]"),
    "<channel|>": ReasoningMarks("<|channel>thought", "<channel|>"),
    "<|channel|>": ReasoningMarks(
        "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"
    ),
    "<|END_THINKING|>": ReasoningMarks("<|START_THINKING|>", "<|END_THINKING|>"),
    "</seed:think>": ReasoningMarks("<seed:think>", "</seed:think>"),
}


def known_marks(tokens: Collection[str]) -> ReasoningMarks:
    return next((marks for token, marks in _KNOWN.items() if token in tokens), ReasoningMarks())


def split_reasoning(text: str) -> tuple[str, str]:
    """Splits a reply into the content of its leading `<think>` block and its answer."""
    thought, closed, answer = text.lstrip().partition(CLOSE)
    return (thought.removeprefix(OPEN).strip(), answer.lstrip()) if closed and thought.startswith(OPEN) else ("", text)
