"""Where trlx scripts look for `ILQLConfig`, so that they get a clear error."""

from typing import NoReturn

from rlhf.errors import InputError


def ILQLConfig(*_: object, **__: object) -> NoReturn:
    raise InputError("ILQL is not supported. Use PPO, or SFT on the best samples.")
