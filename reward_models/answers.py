"""Finds the final answer in a text, and says whether it equals a reference."""

import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal

from reward_models.choices import TEXT_COMMAND, chosen, reference_choice
from reward_models.math_grader import same_value
from reward_models.quantities import IN_PROSE, NUMBER, Quantity
from rlhf.data.readers.cells import is_empty, parsed

_SUPERSCRIPT = re.compile(r"(?<=10)[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:[ \u00a0\u2009\u202f]\d{3})+(?![\d/])")
_MIXED_FRACTION = re.compile(r"(?<![\d./])(\d+) (\d+)/([1-9]\d*)")
_ROOT = re.compile(r"\u221a(?:(\d+)|\(([^()]{1,99})\))")
# The last form of formula leaves out prices, as in "$5 and $10". Lengths are bounded to keep the search linear.
_FORMULA = r"\$\$[^$]{1,999}\$\$|\\\[.{1,999}?\\\]|\\\(.{1,999}?\\\)|(?<!\\)\$(?!\s)[^$\n]{1,999}(?<![\s\\])\$(?!\d)"
_BARE_LATEX = r"(?<!\S)(?=\S*(?:\^|\\[a-z]))\S*[^\s.,;:]"
_MATH_SPAN = re.compile(rf"{_FORMULA}|{_BARE_LATEX}|{IN_PROSE}", re.S)
_WORKING = re.compile(r"[-+*/x\u00d7\u00f7\d\s().,$%]{0,99}=")
_WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{2,}")
_ONLY_MATHS = re.compile(r"(?=.*\w)[-+*/^_=<>()\[\]{}\\.,%a-zA-Z\d \u03c0]+")
_NOT = re.compile(r"\bnot $")
_HEDGE = re.compile(r"(?<![\d./])(\d+),? or (?!\1\b)-?\d+\W{0,9}$")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^\n]+)")
_STATED = re.compile(r"\banswer\**(?: is\b:?|:)[\s*]*([^\n]+)", re.I)


def is_right(output: str, reference: object) -> bool:
    expected, output = _normalize_numbers(_reference_text(reference)), _normalize_numbers(after_reasoning(output))
    if not output:
        return False
    expected = _marked_answer(expected)[0] or expected
    marked, boxed = _marked_answer(output)
    if _normalize_text(marked or output) == _normalize_text(expected):
        return True
    letter, option = reference_choice(expected)
    if letter and (picked := chosen(output, marked)):
        return picked == letter
    if option:
        return is_right(output, option)
    if not _is_maths(_normalize_text(expected)) or (not boxed and _HEDGE.search(marked or output)):
        return False
    given = _latex(marked if boxed else _extract_math(marked, first=True) or _extract_math(output, first=False))
    wanted, got = Quantity.of(expected := _latex(expected)), Quantity.of(given)
    if not given or wanted.has_other_unit(got):
        return False
    # "2e-1" and "2 m" may also be formulas, and "5 million" also answers a question that asks for millions.
    candidates = dict.fromkeys([(wanted.value, got.value), (wanted.value, got.unscaled), (expected, given)])
    if wanted.value != wanted.unscaled:
        candidates.pop((expected, given))  # math-verify would drop the "million"
    return any(same_value(*pair) for pair in candidates)


def after_reasoning(text: str) -> str:
    """Returns the last `<answer>` block outside reasoning, or else the last text there (empty if there is none)."""
    first, *later = text.split("</think>")
    # With no opening tag before the first closing one, the template opened the reasoning.
    parts = [part.partition("<think>")[0] for part in ([first, *later] if "<think>" in first or not later else later)]
    for part in reversed(parts):
        before, closed, _ = part.rpartition("</answer>")
        if closed and "<answer>" in before:
            return before.rpartition("<answer>")[2]
    return next((part for part in reversed(parts) if part.strip()), "")


def references_in(cell: object) -> list[object]:
    """Returns the correct answers in a cell. If it holds a list, any item counts."""
    if isinstance(cell, str) and re.match(r"""\s*\[\s*["']""", cell):  # a list of strings, as a CSV file stores it
        cell = parsed(cell)
    found = [item for item in (cell if isinstance(cell, list | tuple) else [cell]) if not is_empty(item)]
    # Several numbers may also be one answer, such as a point or the roots of an equation.
    if len(found) > 1 and all(isinstance(item, int | float) for item in found):
        found.append(str(found))
    return list(map(_reference_text, found))


def _reference_text(reference: object) -> str:
    if isinstance(reference, Mapping):
        raise ValueError(
            f"`answer` is a mapping of {', '.join(map(repr, reference))}. Pick one of its values by a dotted name "
            "under the data set's `columns`, as in `columns: {answer: COLUMN.KEY}`"
        )
    return format(Decimal(str(reference)), "f") if isinstance(reference, float) else str(reference)  # not as 1e-05


def _normalize_numbers(text: str) -> str:
    """Rewrites numbers in one notation, so that a part of a number is not mistaken for the full number."""
    text = _SUPERSCRIPT.sub(lambda found: f"^{{{unicodedata.normalize('NFKC', found[0])}}}", text)
    text = _SPACED_THOUSANDS.sub(lambda found: re.sub(r"\D", "", found[0]), text.replace("\u2212", "-"))
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3}(?!\d))", "", text)
    text = re.sub(r"\\(?:text|mathrm)\{([ei])\}", r"\1", text)  # or math-verify takes them for units
    return _ROOT.sub(r"\\sqrt{\1\2}", _MIXED_FRACTION.sub(r"\1\\frac{\2}{\3}", text)).strip()


def _is_maths(text: str) -> bool:
    """Plain words do not count: parsed as maths, a word multiplies its letters and so equals its anagrams."""
    return bool(re.search(r"[\d\\^+=<>/\u03c0\u221e]", text) or ("-" in text and not _WORD.search(text)))


def _marked_answer(text: str) -> tuple[str, bool]:
    """Returns the answer that the text marks as final, if any, and whether it was boxed."""
    if boxed := _last_box(text):
        return boxed, True
    # Words after `####` are a Markdown heading, unless the text ends with them.
    hashes = [found[1] for found in _HASHES.finditer(text) if found.end() == len(text) or not _WORD.search(found[1])]
    line = hashes[-1] if hashes else ""
    stated = _STATED.findall(line or text)
    return (stated[-1] if stated else line).strip(), False


def _last_box(text: str) -> str:
    last, opened = "", []
    for brace in re.finditer(r"(\\(?:boxed|fbox) ?\{)|\\.|[{}]", text):
        if brace[1] or brace[0] == "{":
            opened.append(brace)
        elif brace[0] == "}" and opened and (start := opened.pop())[1]:
            last = text[start.end() : brace.start()].strip() or last
    return last


def _extract_math(text: str, first: bool) -> str:
    """Returns the result of a line of pure maths. In prose, returns the first result or the last formula or number."""
    line = text.lstrip("* ").rstrip("* .!?,")
    if _ONLY_MATHS.fullmatch(line) and not _WORD.search(line) and not re.search(r"\d \d", line):
        return line.rpartition("=")[2].strip()
    pieces = [
        found[0]
        for found in _MATH_SPAN.finditer(text)
        if not (first and _WORKING.match(text, found.end()))
        and not _NOT.search(text, max(0, found.start() - 5), found.start())
    ]
    return pieces[0 if first else -1] if pieces else ""


def _normalize_text(text: str) -> str:
    text = " ".join(re.sub(TEXT_COMMAND, r"\1", text).lower().split()).rstrip(".").strip("*$ ").rstrip(".")
    return re.sub(r"^\(([a-z])\)$", r"\1", text)


def _latex(text: str) -> str:
    if re.fullmatch(NUMBER, text):
        text = re.sub(r"[\\$,]", "", text)
    elif re.fullmatch(_FORMULA, text, re.S):
        text = text[2:-2] if text[0] == "\\" else text.strip("$")
    return " ".join(text.split()).removesuffix(".")
