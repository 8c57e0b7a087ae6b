"""Messages and ways to read them, for the tests of the data to share."""

from pathlib import Path

import kit

from rlhf.config.schema import Dataset
from rlhf.data.corpus import Corpus, Source
from rlhf.data.encoding import Encoder
from rlhf.data.parsing.records import Tally, read_records
from rlhf.data.templates.chat import ChatFormat

CHAT = ChatFormat(kit.make_tokenizer(), "open_assistant")


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def system(text):
    return {"role": "system", "content": text}


DIALOGUE = [user("q1"), assistant("a1"), user("q2")]


def read(source, purpose="rl", **options):
    tally, is_path = Tally("test"), isinstance(source, str | Path)
    spec = Dataset(path=str(source) if is_path else "rows", **options)
    return list(read_records(spec, purpose, tally, None if is_path else source)), tally


def openings(specs, purpose="rl"):
    corpus = Corpus([Source(Dataset(**spec)) for spec in specs], purpose)
    return [[prompt.record.opening for prompt in part.first(10**6)] for part in corpus.split(Encoder(CHAT, "rl", 8))]
