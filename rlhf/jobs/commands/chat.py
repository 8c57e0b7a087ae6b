import itertools
import logging
import sys
from collections import Counter

from rlhf.config import load_config
from rlhf.config.schema import Config
from rlhf.data.corpus import Corpus, Source
from rlhf.data.order import Seeds
from rlhf.data.readers.cells import LeftOut
from rlhf.errors import InputError
from rlhf.jobs.history import History
from rlhf.jobs.inference import InferenceModel
from rlhf.models.io.prompting import Prompting
from rlhf.reporting.console import hide_library_bars, printable
from rlhf.types import Message, Record
from rlhf.world import World

log = logging.getLogger(__name__)


def converse(name: str, config: Config) -> None:
    hide_library_bars()
    if config.for_episodes("agent"):
        log.info("You are talking to the model itself. `rlhf eval` and `rlhf generate` run its agent.")
    # A conversation belongs to no data set, so only the run's own tools and environment apply.
    shared = [spec for spec in config.datasets if not spec.has_own_episodes]
    config = config.model_copy(update={"agent": None, "datasets": shared})
    # Each conversation gives the environment the columns of one data record.
    sources = [Source(spec) for spec in config.datasets if config.environment]
    corpus = Corpus(sources, "rl") if sources else None
    rows = itertools.cycle([record.columns for record in corpus.first_records(100)] if corpus else [{}])
    config, text = _as_trained(name, config)
    model, system = InferenceModel(name, config, corpus), [Message(role="system", content=text)] if text else []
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


def _as_trained(name: str, config: Config) -> tuple[Config, str | None]:
    """Returns the config, with the run's chat format and stop strings as defaults, and the system message.

    An exported model already has these, unless its format has no template or release 0.1 wrote it.
    """
    system = next((spec.system for spec in config.datasets[:1]), None)
    if not (history := History.of(name)) or not history.checkpoint:
        return config, system
    run = history.config
    trained = Prompting.of_checkpoint(history.checkpoint, run)
    theirs = {"model": run.model.model_dump(include={"chat_format", "template_options"})}
    theirs["sampling"] = {"stop": trained.stop} if trained.stop else {}
    return load_config([theirs, config]), system or trained.system
