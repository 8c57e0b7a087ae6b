"""`rlhf chat`"""

import sys

from rlhf.config.schema import Config
from rlhf.data.order import Seeds
from rlhf.jobs.inference import InferenceModel
from rlhf.reporting.console import hide_library_bars, printable
from rlhf.types import Message
from rlhf.world import World


def converse(name: str, config: Config) -> None:
    hide_library_bars()
    model = InferenceModel(name, config, has_conversations=False)
    model.load(World.join().device)
    interactive, random = sys.stdin.isatty(), Seeds(config.seed).generator("chat")
    if interactive:
        kind = (
            "/new starts over" if model.chat.templated else "This model has no chat format, so it continues each line"
        )
        print(f"{kind}. Ctrl-D ends.")
    history: list[Message] = []
    while True:
        try:
            line = input("> " if interactive else "")
        except (EOFError, KeyboardInterrupt):
            return
        if line.strip() == "/new" or not model.chat.templated:
            history = []
        if line.strip() in ("", "/new"):
            continue
        history.append(Message(role="user", content=line))
        (response,) = model.respond([model.chat.keep_end(model.chat.prompt(history), model.prompt_limit)], [random])
        history.append(Message(role="assistant", content=response.text))
        print(printable(response.text), flush=True)
