"""Ready rewards, used as `function: reward_models.rules:NAME` with their options under `args`."""

import re
from collections.abc import Sequence

from reward_models.answers import is_right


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


def final_answer(outputs: list[str], answer: Sequence[object]) -> list[float]:
    """1 where the output's final answer equals that of the `answer` column.

    A final answer stands in `\\boxed{}`, or follows `####` or "answer is"; else it is the last number or formula, or
    the whole text. Maths is compared by value with `math-verify`, so `$1,200.00` equals `1200`, and words as text.
    """
    return [float(is_right(output, reference)) for output, reference in zip(outputs, answer, strict=True)]
