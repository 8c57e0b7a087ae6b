"""Ready rewards, used as `function: reward_models.rules:NAME` with their options under `args`."""

import re
from fractions import Fraction
from typing import Any

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/[1-9]\d*)?")
_MARKED = re.compile(r"####[ \t]*([^\n]+)|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|\banswer(?: is:?|:)[ \t]*([^\n]+)", re.I)


def length(output_ids: list[list[int]], target: int | None = None) -> list[float]:
    """The number of tokens. With a target: 0 there, and -1 for each `target` tokens away from it."""
    return [len(ids) if target is None else -abs(len(ids) - target) / max(target, 1) for ids in output_ids]


def repetition(outputs: list[str], n: int = 3) -> list[float]:
    """Minus the share of word n-grams that repeat an earlier one: 0 for none, towards -1 for a loop."""
    scores = []
    for words in (output.lower().split() for output in outputs):
        grams = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
        scores.append(len(set(grams)) / len(grams) - 1 if grams else 0.0)
    return scores


def regex(outputs: list[str], pattern: str, full_match: bool = False) -> list[float]:
    """1 where the pattern is found, or with `full_match` where it is the whole output but for outer blanks."""
    compiled = re.compile(pattern)
    return [float(bool(compiled.fullmatch(text.strip()) if full_match else compiled.search(text))) for text in outputs]


def final_answer(outputs: list[str], answer: list[Any]) -> list[float]:
    """1 where the output's final answer equals that of the `answer` column.

    A final answer follows `####` or "answer is", or stands in `\\boxed{}`; else it is the last number, or the whole
    text. Numbers are compared by value, so `$1,200.00` equals `1200`.
    """
    scores = []
    for output, reference in zip(outputs, answer, strict=True):
        if reference is None or not str(reference).strip():
            raise ValueError("this record has no `answer`")
        expected = _tidy(_marked(str(reference)) or str(reference))
        marked = _marked(output)
        if _NUMBER.fullmatch(expected):
            numbers = _NUMBER.findall((marked or output).replace("\u2212", "-"))
            scores.append(float(bool(numbers) and _value(numbers[0 if marked else -1]) == _value(expected)))
        else:
            scores.append(float(_tidy(marked or output) == expected))
    return scores


def _marked(text: str) -> str:
    found = _MARKED.findall(text)
    inner = "".join(found[-1]) if found else ""
    return inner and (_marked(inner) or inner)


def _tidy(text: str) -> str:
    return " ".join(text.lower().split()).rstrip(".")


def _value(number: str) -> Fraction:
    top, _, bottom = re.sub("[,$]", "", number)[:1000].partition("/")
    return Fraction(top) / int(bottom or 1)
