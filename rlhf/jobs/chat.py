"""`rlhf chat`"""

import sys

from rlhf.config.schema import Config
from rlhf.data.order import Dice
from rlhf.jobs.speaker import Speaker
from rlhf.reporting.console import hide_library_bars, printable
from rlhf.types import Message
from rlhf.world import World


def converse(name: str, config: Config) -> None:
    hide_library_bars()
    speaker = Speaker(name, config, has_conversations=False)
    speaker.load(World.join().device)
    interactive, random = sys.stdin.isatty(), Dice(config.seed).generator("chat")
    if interactive:
        kind = (
            "/new starts over" if speaker.chat.templated else "This model has no chat format, so it continues each line"
        )
        print(f"{kind}. Ctrl-D ends.")
    history: list[Message] = []
    while True:
        try:
            line = input("> " if interactive else "")
        except (EOFError, KeyboardInterrupt):
            return
        if line.strip() == "/new" or not speaker.chat.templated:
            history = []
        if line.strip() in ("", "/new"):
            continue
        history.append(Message(role="user", content=line))
        (response,) = speaker.respond(
            [speaker.chat.keep_end(speaker.chat.prompt(history), speaker.prompt_limit)], [random]
        )
        history.append(Message(role="assistant", content=response.text))
        print(printable(response.text), flush=True)
