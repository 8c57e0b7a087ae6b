"""Built-in rewards, used as `function: reward_models.rules:NAME` with their options under `args`."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from reward_models.answers import after_reasoning, is_right, references_in
from reward_models.code_blocks import program_in
from reward_models.code_grader import grade
from reward_models.code_tests import tests_in
from reward_models.contract import Ungraded
from reward_models.sandbox import Limits
from rlhf.data.readers.reasoning_gym import gym_task
from rlhf.types import Json, Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


def length(output_ids: list[list[int]], target: int | None = None) -> list[float]:
    """The number of tokens. With a target, it is 0 at that length and falls by 1 for each `target` tokens away."""
    return [len(ids) if target is None else -abs(len(ids) - target) / max(target, 1) for ids in output_ids]


def overlong(output_ids: list[list[int]], max_tokens: int, buffer: int) -> list[float]:
    """DAPO's soft penalty (Yu et al. 2025): 0 until the last `buffer` of `max_tokens`, over which it falls to -1."""
    if not 0 < buffer <= max_tokens:
        raise ValueError(f"`buffer` ({buffer}) must be from 1 to `max_tokens` ({max_tokens})")
    return [max(-1.0, min(0.0, (max_tokens - buffer - len(ids)) / buffer)) for ids in output_ids]


def reasoning_format(
    outputs: list[str],
    messages: list[list[Message]],
    prompt_ids: list[list[int]],
    tokenizer: "PreTrainedTokenizerFast",
    tag: str = "think",
    answer_tag: str | None = None,
) -> list[float]:
    """1 for one `<think>` block and then an answer, neither of them blank. The prompt may have opened the block."""
    tags = [f"<{end}{name}>" for name in filter(None, [tag, answer_tag]) for end in ("", "/")]
    # Whether the text before, between and after the tags must hold something.
    filled = [False, True, False, True, False] if answer_tag else [False, True, True]
    scores = []
    for output, conversation, ids in zip(outputs, messages, prompt_ids, strict=True):
        reply = conversation[-1]["content"]
        prefill = reply.removesuffix(output).strip()
        opened = tokenizer.decode(ids).rstrip().removesuffix(prefill).rstrip().endswith(tags[0])
        pieces = re.split(f"({'|'.join(map(re.escape, tags))})", tags[0] + reply if opened else reply)
        scores.append(float(pieces[1::2] == tags and [bool(text.strip()) for text in pieces[::2]] == filled))
    return scores


def repetition(outputs: list[str], n: int = 3) -> list[float]:
    """Minus the fraction of word n-grams that repeat an earlier one: 0 for none, and near -1 for a loop."""
    scores = []
    for words in (output.lower().split() for output in outputs):
        grams = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
        scores.append(len(set(grams)) / len(grams) - 1 if grams else 0.0)
    return scores


def regex(outputs: list[str], pattern: str, full_match: bool = False) -> list[float]:
    """1 if the pattern is found. With `full_match`, it must match the entire output, ignoring outer whitespace."""
    compiled = re.compile(pattern)
    return [float(bool(compiled.fullmatch(text.strip()) if full_match else compiled.search(text))) for text in outputs]


def final_answer(
    outputs: list[str],
    answer: Sequence[object],
    finished: Sequence[bool] | None = None,
    in_reasoning: Sequence[bool] | None = None,
) -> list[float | None]:
    """1 where the output's final answer equals that of the `answer` column, and None where that is empty.

    Only an `<answer>` block, or else what follows `</think>`, is read. A truncated output has no final answer.
    A final answer is in `\\boxed{}`, or follows `####` or "answer is"; else it is the last number or formula, or
    the entire text. Maths is compared by value with `math-verify`, so `$1,200.00` equals `1200`, and words as text.
    """
    return [
        float(any(is_right(text, each) for each in references)) if (references := references_in(given)) else None
        for text, given in zip(_answers(outputs, finished, in_reasoning), answer, strict=True)
    ]


def reasoning_gym(
    outputs: list[str],
    gym: list[dict[str, Json] | None],
    finished: Sequence[bool] | None = None,
    in_reasoning: Sequence[bool] | None = None,
) -> list[float | None]:
    """A `reasoning_gym:` task's own score of the last `<answer>` block, or else of all that follows any reasoning."""
    return [
        (gym_task(entry["task"], entry["args"]).score_answer(text, entry) if text else 0.0) if entry else None
        for text, entry in zip(_answers(outputs, finished, in_reasoning), gym, strict=True)
    ]


def passes_tests(
    outputs: list[str],
    tests: Sequence[Json],
    messages: Sequence[list[Message]] | None = None,
    in_reasoning: Sequence[bool] | None = None,
    max_seconds: float = Limits.seconds,
    max_memory_mb: int = Limits.memory >> 20,
) -> list[float | Ungraded | None]:
    """1 where the output's last fenced block passes the `tests` column in a sandbox, and None where that is empty."""
    if max_seconds <= 0 or max_memory_mb < 32:
        raise ValueError("`max_seconds` must be above 0, and `max_memory_mb` at least 32")
    replies = [each[-1]["content"] for each in messages] if messages else outputs  # a prefill may open the block
    programs = list(map(program_in, _answers(replies, None, in_reasoning)))
    return grade(programs, list(map(tests_in, tests)), Limits(max_seconds, int(max_memory_mb) << 20))


def _answers(outputs: list[str], finished: Sequence[bool] | None, in_reasoning: Sequence[bool] | None) -> list[str]:
    """Returns the part of each output that may hold its answer."""
    rows = zip(outputs, finished or [True] * len(outputs), in_reasoning or [False] * len(outputs), strict=True)
    return [after_reasoning(f"<think>{s}" if is_open else s).strip() if ended else "" for s, ended, is_open in rows]
