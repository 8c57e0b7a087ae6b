"""`model.chat_template`: a template from a file, or from another model."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from rlhf.errors import InputError
from rlhf.text_files import open_text
from rlhf.types import Json

_MARKER = re.compile(r"<[|\uff5c][^\s|\uff5c<>'\"{}]+[|\uff5c]>|<(?:start|end)_of_\w+>")


class ChatTemplate(NamedTuple):
    text: str | dict[str, str]  # a model may have several, by name
    tokens: list[str]  # the control tokens that it writes
    response_template: Json = None  # how its replies are parsed, if its model says

    def install(self, tokenizer: PreTrainedTokenizerBase) -> list[str]:
        """Returns the tokens to add. A marker that the model's own template writes as plain text stays so."""
        own = str(tokenizer.chat_template or "")
        tokenizer.chat_template = self.text
        if self.response_template:
            tokenizer.response_template = self.response_template
        return [token for token in self.tokens if token not in own]


def read_chat_template(source: str, tokenizer_of: Callable[[str], PreTrainedTokenizerBase]) -> ChatTemplate:
    if (path := Path(source).expanduser()).is_file():
        text = _in_file(path)
        return ChatTemplate(text, list(dict.fromkeys(_MARKER.findall(str(text)))))
    try:
        tokenizer = tokenizer_of(source)
    except InputError as error:
        raise InputError(f"`model.chat_template`: {source} is neither a file nor a model. {error}") from None
    if not (text := tokenizer.chat_template):
        raise InputError(f"`model.chat_template`: {source} has no chat template. Name a chat model, or a file.")
    special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    tokens = [token for token in special if token in str(text)]
    return ChatTemplate(text, tokens, getattr(tokenizer, "response_template", None))


def _in_file(path: Path) -> str | dict[str, str]:
    with open_text(path) as file:
        text = file.read()
    if path.suffix.lower() == ".json":
        try:
            found = json.loads(text)["chat_template"]
            return {each["name"]: each["template"] for each in found} if isinstance(found, list) else found[:]
        except (ValueError, LookupError, TypeError):
            raise InputError(f"{path} is not JSON with a `chat_template`. Name a Jinja file, or a model.") from None
    if not text.strip():
        raise InputError(f"`model.chat_template`: {path} is empty. Name a Jinja file, or a model.")
    return text.rstrip() if text.rstrip().endswith("%}") else text  # blank lines at the end would follow every prompt
