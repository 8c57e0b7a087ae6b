import itertools
import logging
import sys
from collections import Counter
from pathlib import Path

from rlhf.config import load_config
from rlhf.config.schema import Config
from rlhf.data.corpus import Corpus, Source
from rlhf.data.order import Seeds
from rlhf.data.readers.cells import LeftOut
from rlhf.errors import InputError
from rlhf.images import from_file
from rlhf.jobs.history import History
from rlhf.jobs.inference import InferenceModel
from rlhf.models.io.prompting import Prompting
from rlhf.reporting.console import hide_library_bars, printable
from rlhf.types import IMAGE_MARK, Image, Message, Record, with_only_real_marks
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
        attach = " /image FILE adds an image to your next message." if model.chat.processor else ""
        print(f"{kind}.{attach} Ctrl-D ends.")
    history: list[Message] = []
    attached: list[Image] = []
    while True:
        try:
            line = input("> " if interactive else "")
        except (EOFError, KeyboardInterrupt):
            return
        if line.strip() == "/new" or not model.chat.templated:
            history = []
        if line.strip() in ("", "/new"):
            attached = [] if line.strip() else attached
            continue
        if line.split()[0] == "/image":
            try:
                attached.append(_attached(line.strip().removeprefix("/image").strip(), model))
            except InputError as error:
                if not interactive:
                    raise
                print(printable(str(error)))
            continue
        if not history:
            columns = next(rows)
        history.append(message := Message(role="user", content=line))
        if attached:
            message.update(Message(content=IMAGE_MARK * len(attached) + with_only_real_marks(message), images=attached))
            attached = []
        try:
            prompts = model.encoder(Record([*system, *history], columns=columns), Counter())
        except LeftOut as cause:
            raise InputError(f"{name} cannot take this conversation, since {cause}.") from None
        (transcript,) = model.roll_out(prompts, [random])
        history = transcript.sample.messages[len(system) :]
        print(printable(transcript.sample.shown), flush=True)


def _attached(name: str, model: InferenceModel) -> Image:
    if not model.chat.processor:
        raise InputError(f"{model.description.name} reads only text, so it takes no image.")
    # A terminal quotes a file that is dropped on it, or escapes its spaces.
    if not (path := Path(name.strip("'\"").replace("\\ ", " ")).expanduser()).is_file():
        raise InputError(f"There is no file {path}. Write /image and the path of one.")
    image = from_file(path)
    model.chat.expansions(Record([Message(role="user", content=IMAGE_MARK, images=[image])], where="/image"))
    return image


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
