"""Finds the final answer in a text, and says whether it equals a reference."""

import re
from collections.abc import Mapping
from decimal import Decimal

from reward_models.math_grader import same_value

_NUMBER = r"(?:(?<![\w)])-)?(?:\\?\$)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/[1-9]\d*)?"
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:[ \u00a0\u2009\u202f]\d{3})+(?![\d/])")
_MIXED_FRACTION = re.compile(r"(?<![\d./])(\d+) (\d+)/([1-9]\d*)")
_ROOT = re.compile(r"\u221a(?:(\d+)|\(([^()]{1,99})\))")
# The last form of formula leaves out prices, as in "$5 and $10". Lengths are bounded to keep the search linear.
_FORMULA = r"\$\$[^$]{1,999}\$\$|\\\[.{1,999}?\\\]|\\\(.{1,999}?\\\)|(?<!\\)\$(?!\s)[^$\n]{1,999}(?<![\s\\])\$(?!\d)"
_BARE_LATEX = r"(?<!\S)(?=\S*(?:\^|\\[a-z]))\S*[^\s.,;:]"
_PIECE = re.compile(rf"{_FORMULA}|{_BARE_LATEX}|{_NUMBER}%?", re.S)
_WORKING = re.compile(r"[-+*/x\u00d7\u00f7\d\s().,$%]{0,99}=")
_WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{2,}")
_ONLY_MATHS = re.compile(r"(?=.*\w)[-+*/^_=<>()\[\]{}\\.,%a-zA-Z\d \u03c0]+")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^\n]+)")
_STATED = re.compile(r"\banswer\**(?: is\b:?|:)[\s*]*([^\n]+)", re.I)


def is_right(output: str, reference: object) -> bool:
    expected = _reference_text(reference)
    expected, output = _marked(expected)[0] or expected, _respelled(after_reasoning(output).strip() or output)
    marked, boxed = _marked(output)
    if _tidy(marked or output) == _tidy(expected):
        return True
    # As maths, a word would be the product of its letters, and equal to its anagrams.
    if not re.search(r"[\d\\^+=<>/\u03c0\u221e]", _tidy(expected)):
        return False
    given = marked if boxed else _piece(marked, first=True) or _piece(output, first=False)
    if counted := re.fullmatch(rf"({_NUMBER})(?: [a-z]{{3,}})+", _tidy(given)):  # as in "18 eggs"
        given = counted[1]
    return bool(given) and same_value(_latex(expected), _latex(given))


def after_reasoning(text: str) -> str:
    """The last `<answer>` block, or else all that follows `</think>`."""
    before, closed, _ = text.rpartition("</answer>")
    return before.rpartition("<answer>")[2] if closed and "<answer>" in before else text.rpartition("</think>")[2]


def _reference_text(reference: object) -> str:
    if isinstance(reference, Mapping):
        raise ValueError(
            f"`answer` is a mapping of {', '.join(map(repr, reference))}. Pick one of its values by a dotted name "
            "under the data set's `columns`, as in `columns: {answer: COLUMN.KEY}`"
        )
    if reference is None or reference != reference or not str(reference).strip():  # NaN is an empty cell
        raise ValueError("this record has no `answer`")
    text = format(Decimal(str(reference)), "f") if isinstance(reference, float) else str(reference)  # not as 1e-05
    return _respelled(text)


def _respelled(text: str) -> str:
    """So that no part of a number passes for the whole."""
    text = _SPACED_THOUSANDS.sub(lambda found: re.sub(r"\D", "", found[0]), text.replace("\u2212", "-"))
    return _ROOT.sub(r"\\sqrt{\1\2}", _MIXED_FRACTION.sub(r"\1\\frac{\2}{\3}", text)).strip()


def _marked(text: str) -> tuple[str, bool]:
    """The answer that the text marks as final, if any, and whether it stood in a box."""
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


def _piece(text: str, first: bool) -> str:
    """What a line of pure maths comes to, or else the first result or the last among the words."""
    line = text.lstrip("* ").rstrip("* .!?,")
    if _ONLY_MATHS.fullmatch(line) and not _WORD.search(line) and not re.search(r"\d \d", line):
        return line.rpartition("=")[2].strip()
    pieces = [found[0] for found in _PIECE.finditer(text) if not (first and _WORKING.match(text, found.end()))]
    return pieces[0 if first else -1] if pieces else ""


def _tidy(text: str) -> str:
    text = " ".join(_TEXT_COMMAND.sub(r"\1", text).lower().split()).rstrip(".").strip("*$ ").rstrip(".")
    return re.sub(r"^\(([a-z])\)$", r"\1", text)


def _latex(text: str) -> str:
    if re.fullmatch(_NUMBER, text):
        text = re.sub(r"[\\$,]", "", text)
    elif re.fullmatch(_FORMULA, text, re.S):
        text = text[2:-2] if text[0] == "\\" else text.strip("$")
    return " ".join(text.split()).removesuffix(".")
