"""The value types that config sections are made of."""

import codecs
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

Json = Any  # whatever a user's config holds; importing it from `rlhf.types` would import numpy

ADDRESS = r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[^\s?#]*)?"
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_switch(value: Json) -> Json:
    return _WORDS.get(value.lower(), value) if isinstance(value, str) else value


def _known_encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError("is not an encoding that Python knows") from None


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z\d_]*", name):
        raise ValueError("should name an environment variable, like OPENAI_API_KEY, and not hold a key")
    return name


def _split_commas(value: Json) -> Json:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


Switch = Annotated[bool, BeforeValidator(read_switch)]
Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Names = Annotated[list[Text], BeforeValidator(_split_commas)]
Variable = Annotated[str, AfterValidator(_variable_name)]
Encoding = Annotated[str, AfterValidator(_known_encoding)]

# Preflight replaces `auto` before a run reads the key, so the rest of the code is typed without it.
AUTO: Any = "auto"
if TYPE_CHECKING:
    AutoCount = int
    AutoLength = int
    AutoRate = float
    AutoSide = Literal["left", "right", "none"]
    AutoSwitch = bool
else:
    AutoCount = Count | Literal["auto"]
    AutoLength = Annotated[int, Field(ge=2)] | Literal["auto"]
    AutoRate = NonNegative | Literal["auto"]
    AutoSide = Literal["auto", "left", "right", "none"]
    AutoSwitch = Switch | Literal["auto"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)
