"""Adds the columns that belong in a question's prompt: a passage, multiple-choice options, and earlier turns."""

import itertools
import re
import string
from collections.abc import Iterator
from dataclasses import replace

from rlhf.data.parsing import layouts
from rlhf.data.readers.cells import Fields, holds_messages, is_empty, parsed
from rlhf.data.readers.rows import ROWS_TO_SNIFF, Row
from rlhf.types import Json, Record

_PASSAGES, _OPTIONS = ("context", "passage"), ("options", "choices")
_LABELLED = ({"key", "value"}, {"label", "text"})
_LETTERED = re.compile(r"\s*\(?[A-Za-z]\s?[.):]")


def join_prompt_parts(record: Record, fields: Fields, row: Row) -> set[str]:
    """Adds those columns to `record`, and returns their names. Raises if it is unclear where a column belongs."""
    name = layouts.context_name(fields) or "text"
    question = fields.get(name)
    is_text = isinstance(question, str) and not holds_messages(question)
    # A conversation is complete as it is, and many sets repeat a part of it under another name.
    others = ("input", *layouts.PROMPT_NAMES, *layouts.SYSTEM_NAMES) if is_text else ()
    asked = list(itertools.dropwhile(lambda message: message["role"] == "assistant", reversed(record.messages)))
    joined, prompt = set(), " ".join(message["content"] for message in reversed(asked))
    for part in (*_PASSAGES, *_OPTIONS, "history", *others):
        value = fields.get(part)
        value = value if part in others else parsed(value)
        if part == name or _in_prompt(value, prompt) or _in_prompt(fields[part], prompt):
            continue
        is_list = isinstance(value, list) and len(value) > 1
        if part in _OPTIONS and not (isinstance(value, str) or is_list or _options(value)):
            continue  # settings of some kind, for a reward
        if not (is_text and _join(record, question, part, value, row)):
            how = f"To add it, set `columns: {{instruction: {name}, input: {part}}}`"
            how = how if is_text and isinstance(value, str) else f"If it should be, write it into `{name}`"
            raise row.error(
                f"`{part}` is not part of the prompt in `{name}`. {how}. To keep it from the model, and give it only "
                f"to rewards, set `columns: {{{part}: null}}`."
            )
        joined.add(part)
        prompt = " ".join([prompt, *_leaves(value)])
    return joined


def with_lettered_answers(rows: Iterator[tuple[Fields, Row]]) -> Iterator[tuple[Fields, Row]]:
    """If we add letters to the options, converts a numeric `answer` (as in MMLU) to a letter too."""
    first = list(itertools.islice(rows, ROWS_TO_SNIFF))
    numbered = [(*found, row) for fields, row in first if (found := _numbered_answer(fields))]
    if all(str(number) in options for number, options, _ in numbered):  # the numbers are the options' text, not indices
        yield from itertools.chain(first, rows)
        return
    starts = [n for n in (0, 1) if all(0 <= number - n < len(options) for number, options, _ in numbered)]
    for fields, row in itertools.chain(first, rows):
        if found := _numbered_answer(fields):
            if len(starts) != 1 or not 0 <= found[0] - starts[0] < len(found[1]):
                raise row.error(
                    f"`answer` is {found[0]}, and the data does not show whether it counts the options from 0 or from "
                    "1. Write the option's letter there."
                )
            letter = string.ascii_uppercase[found[0] - starts[0]]
            value = {name: letter if str(name).strip().lower() == "answer" else v for name, v in row.value.items()}
            fields, row = fields | {"answer": letter}, replace(row, value=value)
        yield fields, row


def _numbered_answer(fields: Fields) -> tuple[int, list[str]] | None:
    """Returns a numeric answer with its options, unless the question already includes them."""
    if not re.fullmatch(r"[0-9]{1,2}", str(fields.get("answer")).strip()):
        return None
    question = str(fields.get(layouts.context_name(fields) or "text"))
    lists = (value for name in _OPTIONS if isinstance(value := parsed(fields.get(name)), list))
    options = next((_texts(value) for value in lists if _options(value) and not _in_prompt(value, question)), [])
    return (int(fields["answer"]), options) if options else None


def _join(record: Record, question: Json, part: str, value: Json, row: Row) -> bool:
    asked = [i for i, m in enumerate(record.messages) if m["role"] == "user" and question in m["content"]]
    if not asked:
        return False
    message = record.messages[asked[-1]]
    if part in _PASSAGES and (passages := _texts([value] if isinstance(value, str) else value)):
        message["content"] = "\n\n".join([*passages, message["content"]])
    elif part in _OPTIONS and (options := _options(value)):
        message["content"] += "\n\n" + "\n".join(options)
    elif part == "history" and isinstance(value, list):
        record.messages[asked[-1] : asked[-1]] = layouts.earlier_turns(value, row)
        record.plain = False
    else:
        return False
    return True


def _options(value: Json) -> list[str]:
    """Returns one lettered line per option. Accepts a list, a mapping from letters, or ARC's or MedQA's layout."""
    letters: Json = []
    if isinstance(value, list) and all(isinstance(item, dict) and item.keys() in _LABELLED for item in value):
        value = {item.get("key", item.get("label")): item.get("value", item.get("text")) for item in value}
    if isinstance(value, dict):
        given = {key: item for key, item in value.items() if item is not None}
        letters, value = (
            (given["label"], given["text"]) if given.keys() == {"label", "text"} else (given, [*given.values()])
        )
        if not (letters := _texts(list(letters))) or any(len(letter) > 1 for letter in letters):
            return []
    texts = _texts(value)
    if len(texts) < 2 or len(texts) > len(letters or string.ascii_uppercase):
        return []
    if all(map(_LETTERED.match, texts)) and len({text.strip("( ")[0] for text in texts}) == len(texts):
        return texts
    return [f"{letter}. {text}" for letter, text in zip(letters or string.ascii_uppercase, texts, strict=False)]


def _texts(value: Json) -> list[str]:
    is_flat = isinstance(value, list) and all(isinstance(item, str | int | float) for item in value)
    return [str(item) for item in value] if is_flat else []


def _in_prompt(value: Json, prompt: str) -> bool:
    """Whether the prompt already contains all of `value`. Short options need a label, as they may match by chance."""
    if not (leaves := [leaf for leaf in _leaves(value) if leaf]):
        return True
    text = " ".join(prompt.split())
    if options := _options(value):
        first = re.escape(_LETTERED.sub("", options[0], count=1).strip())
        if not (re.search(rf"\w\s?[.):\]]\s*{first}", text) or min(map(len, leaves)) > 12):
            return False
    return all(leaf in text for leaf in leaves)


def _leaves(value: Json) -> Iterator[str]:
    if holds_messages(value) and isinstance(value, dict):
        value = [item for key, item in value.items() if key.lower() not in ("role", "from")]
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif not is_empty(value):
        yield " ".join(str(value).split())
