"""Finds the final answer in a text, and says whether it equals a reference."""

import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal

from reward_models.math_grader import same_value
from rlhf.data.cells import is_empty, parsed

_NUMBER = r"(?:(?<![\w)])-)?(?:\\?\$)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/[1-9]\d*)?"
_E_NOTATION = re.compile(r"(?<![\w.])(\d+(?:\.\d*)?|\.\d+)[eE]([-+]?\d{1,2})(?!\w|\.\d)")
_POWER_OF_TEN = re.compile(
    r"(?<![\w.^/])(\d+(?:\.\d+)?) ?(?:\\times|\\cdot|[x*\u00d7]) ?10 ?(?:\^|\*\*) ?"
    r"(?:[{(]([-+]?\d{1,2})[})]|([-+]?\d{1,2})(?!\d))"
)
_SUPERSCRIPT = re.compile(r"(?<=10)[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
# A number with its unit after it: in brackets, in a text command, as words, or as a symbol that is no variable.
_SYMBOLS = "mm|cm|km|mg|kg|ml|mL|ft|in|mi|lb|lbs|oz|hr|Hz|kHz|kJ|kW|Pa|kPa|eV|m/s|km/h"
_QUANTITY = re.compile(
    rf"(?P<number>{_NUMBER})(?:\\[ ,;!]|[ ~])*"
    rf"(?P<unit>\([^\W\d][^()]*\)|\\(?:text|mathrm|mbox)\{{[^{{}}\d]*\}}\S*|(?<= )[A-Za-z]{{3,}}(?: [A-Za-z]{{2,}})*"
    rf"|(?:{_SYMBOLS}|(?<= )[mgsNJWVKL])(?:\^\{{?[23]\}}?)?|\u00b0[CF]?|\^\{{?\\circ\}}?)"
)
_SCALES = re.compile(r"\b(hundred|thousand|million|billion|trillion|dozen|percent|squared|cubed|or|and|to|not)\b", re.I)
_CHOICE = re.compile(
    r"(?i:(?:option|choice) )?(?:\(([A-Za-z])\)|([A-Z])(?=[.):,]|$| [-(\u2013\u2014]| (?:is|because|since)\b))(.*)",
    re.S,
)
_ANOTHER_CHOICE = re.compile(r"(?:[\s,]*(?:or|and|/)\s*|[\s,]+)\(?[A-J](?:\)|\.?$|,| or\b| and\b)|.*\bor \(?[A-J]\b")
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
    expected, output = _respelled(_reference_text(reference)), _respelled(after_reasoning(output))
    if not output:
        return False
    expected = _marked(expected)[0] or expected
    marked, boxed = _marked(output)
    if _tidy(marked or output) == _tidy(expected):
        return True
    if (letter := _choice(expected)) and (chosen := _choice(marked or output)):
        return chosen == letter
    if re.fullmatch(r"\([A-Z]\).+", expected):  # the letter is only a name for what follows it
        return is_right(output, expected[3:])
    given = marked if boxed else _piece(marked, first=True) or _piece(output, first=False)
    (expected, unit), (given, given_unit) = _quantity(expected), _quantity(given)
    # As maths, a word would be the product of its letters, and equal to its anagrams.
    if not re.search(r"[\d\\^+=<>/\u03c0\u221e]", _tidy(expected)):
        return False
    if unit != given_unit and all(re.fullmatch(_SYMBOLS + "|[mgs]", each) for each in (unit, given_unit)):
        return False
    if counted := re.fullmatch(rf"({_NUMBER})(?: [a-z]{{3,}})+", _tidy(given)):  # as in "18 eggs"
        given = counted[1]
    # math-verify rounds to six places, after which all small numbers are equal.
    if all(re.fullmatch(r"-?\d*\.?\d+", each) for each in (expected, given)) and 0 < abs(Decimal(expected)) < 1e-3:
        return abs(Decimal(given) / Decimal(expected) - 1) < 1e-3
    return bool(given) and same_value(_latex(expected), _latex(given))


def after_reasoning(text: str) -> str:
    """What follows `</think>`, or of that the last `<answer>` block. Reasoning that never ends leaves nothing."""
    answer = text.rpartition("</think>")[2].partition("<think>")[0]
    before, closed, _ = answer.rpartition("</answer>")
    return before.rpartition("<answer>")[2] if closed and "<answer>" in before else answer


def references_in(cell: object) -> list[object]:
    """The right answers that a cell holds: any item of a list counts."""
    if isinstance(cell, str) and re.match(r"""\s*\[\s*["']""", cell):  # as a CSV file spells a list of texts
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


def _respelled(text: str) -> str:
    """So that no part of a number passes for the whole."""

    def in_full(found: re.Match[str]) -> str:
        return format(Decimal(found[1]).scaleb(int(found[found.lastindex or 0])), "f")

    text = _SUPERSCRIPT.sub(lambda found: f"^{{{unicodedata.normalize('NFKC', found[0])}}}", text)
    text = _SPACED_THOUSANDS.sub(lambda found: re.sub(r"\D", "", found[0]), text.replace("\u2212", "-"))
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3}(?!\d))", "", text)
    text = _POWER_OF_TEN.sub(in_full, _E_NOTATION.sub(in_full, text))
    return _ROOT.sub(r"\\sqrt{\1\2}", _MIXED_FRACTION.sub(r"\1\\frac{\2}{\3}", text)).strip()


def _choice(text: str) -> str:
    """The letter of the one option that the text starts with, as in "(C) 48" or "C. It is even"."""
    found = _CHOICE.fullmatch(re.sub(r"[*$]|\\(?= )", "", _TEXT_COMMAND.sub(r"\1", text)).strip())
    if not found or _ANOTHER_CHOICE.match(found[3]) or re.match(r"[-+^/=(\\]|\.\w|\. [A-Z]\.", found[3]):
        return ""
    return (found[1] or found[2]).upper()


def _quantity(text: str) -> tuple[str, str]:
    """A number and its unit. Any other text comes back whole, with no unit."""
    found = _QUANTITY.fullmatch(_latex(text) if re.fullmatch(_FORMULA, text, re.S) else text.rstrip("."))
    if not found or _SCALES.search(found["unit"]):
        return text, ""
    return found["number"], _tidy(found["unit"]).strip("() ")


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
