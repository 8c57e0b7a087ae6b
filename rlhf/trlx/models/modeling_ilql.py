"""Where trlx scripts look for `ILQLConfig`, so that they get a clear refusal."""

from typing import Any, NoReturn

from rlhf.errors import InputError


def ILQLConfig(*_: Any, **__: Any) -> NoReturn:
    raise InputError("ILQL is not offered. Use PPO, or SFT on the best samples.")
