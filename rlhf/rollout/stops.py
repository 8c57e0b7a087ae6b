"""Decides when a response ends, and what its text is."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from rlhf.data.templates.chat import ChatFormat

Ending = Literal["eos", "stop", "length"]


@dataclass(frozen=True)
class StopRules:
    chat: ChatFormat
    end_ids: tuple[int, ...]
    strings: Sequence[str]
    min_new_tokens: int
    max_new_tokens: int
    _may_complete: dict[int, bool] = field(default_factory=dict, init=False, compare=False)
    _variants: dict[tuple[str, ...], "StopRules"] = field(default_factory=dict, init=False, compare=False)

    def including(self, strings: tuple[str, ...]) -> "StopRules":
        """Returns these rules with a request's own stop strings too."""
        if strings and strings not in self._variants:
            self._variants[strings] = replace(self, strings=[*self.strings, *strings])
        return self._variants[strings] if strings else self

    def cut(self, prompt: Sequence[int], response: Sequence[int]) -> tuple[list[int], Ending | None]:
        """Returns another sampler's response up to where it should have ended, and why it ends there, if it does."""
        ids: list[int] = []
        for token in response:
            ids.append(token)
            if ending := self.ending(prompt, ids):
                return ids, ending
        return ids, None

    def ending(self, prompt: Sequence[int], response: Sequence[int]) -> Ending | None:
        """Returns why `response` ends at its last token, if it does, given that it did not end earlier."""
        if response[-1] in self.end_ids:
            return "eos"
        if self.strings and len(response) >= self.min_new_tokens and self._may_complete_a_string(response[-1]):
            # A token holds at least a byte, so a new match lies within this many tokens of the end.
            start = max(0, len(response) - max(len(string.encode()) for string in self.strings) - 1)
            before = response[:start] or prompt
            tails = response[start:], response[start:-1]
            # A stop string may be a special token, such as `<|prompter|>`.
            now, earlier = (self.chat.decode(tail, before, keep_special=True) for tail in tails)
            if any(now.count(string) > earlier.count(string) for string in self.strings):
                return "stop"
        return "length" if len(response) >= self.max_new_tokens else None

    def _may_complete_a_string(self, token: int) -> bool:
        """Rules most tokens out without decoding the response, which would take longer than a GPU's step."""
        if token not in self._may_complete:
            # Alone, a token may lose its leading space, and a part of a character shows as U+FFFD.
            text = self.chat.decode([token, token], keep_special=True)
            self._may_complete[token] = not text or "\ufffd" in text or any(s[-1] in text for s in self.strings)
        return self._may_complete[token]

    def text(self, prompt: Sequence[int], response: Sequence[int], ending: Ending) -> str:
        """Returns the text that a reward sees: no special tokens, and nothing from the stop string on."""
        text = self.chat.reply_text(response[:-1] if ending == "eos" else response, prompt)
        if ending != "stop":
            return text
        earlier = self.chat.reply_text(response[:-1], prompt)
        fresh = [text.find(string, max(0, len(earlier.rstrip("\ufffd")) - len(string) + 1)) for string in self.strings]
        return text[: min((start for start in fresh if start >= 0), default=len(text))].rstrip()
