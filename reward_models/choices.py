"""Finds the multiple-choice letter in a reference answer and in a model's output."""

import re

TEXT_COMMAND = r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}"
_LABEL = r"(?i:(?:option|choice) )?(?:[(\[]([A-Ja-j])[)\]]|([A-J])\b)"
_LABELLED = re.compile(r"(?:\(([A-J])\)|([A-J])(?:[):]|\.(?! [a-z])))(?:\s+(.+))?|([A-J])|\(([a-j])\)", re.S)
_ANY_LABEL = re.compile(r"(?<![\w\\])[A-J](?![\w'])")
# A bare letter is a choice only if one of these follows it. Otherwise it is a word or a variable.
_AFTER_LETTER = re.compile(r"$|[):,;]|\.(?!\w)| \(| [-\u2013\u2014] [^\W\d]{2}| (?:is|as|because|since)\b")
_MORE = re.compile(r"(?:[\s,.]*(?:or|and|/)\s*|[\s,.]+)\(?[A-J](?:\)|\.?$|[,.]| or\b| and\b)|[-+^/=(\\]")
_OTHER_AT_END = re.compile(r"\b(?:or|is) \(?([A-J])\)?\W*$")
_PICKED = re.compile(
    r"(?i:\b(?:correct|right|best) (?:option|choice|one) is:?) \(?([A-J])\b(?!\)?,? (?:or|and)\b)"
    r"|(?i:\b(?:option|choice)) \(?([A-J])\)? is (?:the )?(?:correct|right|best)\b"
)
_DECORATION = re.compile(rf"""{TEXT_COMMAND}|[*$"\u201c\u201d]|\\(?= )""")


def reference_choice(reference: str) -> tuple[str, str]:
    """Splits a reference such as "C" or "(C) 48" into its letter and text. Both are empty if it is not a choice."""
    plain = re.sub(r"^\$?\\text(?:bf)?\{([^{}]*)\}(?:\\(?= ))?\$?", r"\1", reference).strip()
    found = _LABELLED.fullmatch(plain)
    if not found or re.search(r"\([A-J]\)|\b[A-J][):]", option := found[3] or ""):
        return "", ""
    return (found[1] or found[2] or found[4] or found[5]).upper(), option


def chosen(output: str, marked: str) -> str:
    """Returns the one letter that an output picks, if any. `marked` is what it gives as its final answer."""
    if marked:
        return _leading_letter(marked)
    text = _plain(output)
    if picks := {first or second for first, second in _PICKED.findall(text)}:
        return picks.pop() if len(picks) == 1 else ""
    if re.fullmatch(_LABEL + r"\.?", last := text.rpartition("\n")[2].strip()):
        return _leading_letter(last)
    # An output that lists several options has not picked the first of them.
    return _leading_letter(text) if len(set(_ANY_LABEL.findall(text))) <= 1 else ""


def _leading_letter(text: str) -> str:
    found = re.fullmatch(_LABEL + "(.*)", _plain(text), re.S)
    if not found or (found[2] and not _AFTER_LETTER.match(found[3])) or _MORE.match(found[3]):
        return ""
    letter, other = (found[1] or found[2]).upper(), _OTHER_AT_END.search(found[3])
    return "" if other and other[1] != letter else letter


def _plain(text: str) -> str:
    return _DECORATION.sub(r"\1", text).strip()
