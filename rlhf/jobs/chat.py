"""`rlhf chat`"""

import itertools
import sys
from collections import Counter

from rlhf.config.schema import Config
from rlhf.data.cells import LeftOut
from rlhf.data.corpus import Corpus, Source
from rlhf.data.order import Seeds
from rlhf.errors import InputError
from rlhf.jobs.inference import InferenceModel
from rlhf.reporting.console import hide_library_bars, printable
from rlhf.types import Message, Record
from rlhf.world import World


def converse(name: str, config: Config) -> None:
    hide_library_bars()
    # An environment gets the columns of the data's records, one for each conversation.
    sources = [Source(spec) for spec in config.datasets if config.environment]
    corpus = Corpus(sources, "rl") if sources else None
    rows = itertools.cycle([record.columns for record in corpus.first_records(100)] if corpus else [{}])
    model = InferenceModel(name, config, has_conversations=False, columns=corpus.columns if corpus else ())
    system = [
        Message(role="system", content=spec.system) for spec in config.datasets[:1] if spec.system and config.has_turns
    ]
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
        if not history:
            columns = next(rows)
        history.append(Message(role="user", content=line))
        try:
            prompts = model.encoder(Record([*system, *history], columns=columns), Counter())
        except LeftOut as cause:
            raise InputError(f"{name} cannot take this conversation, since {cause}.") from None
        (transcript,) = model.roll_out(prompts, [random])
        history = transcript.sample.messages[len(system) :]
        print(printable(transcript.sample.shown), flush=True)
