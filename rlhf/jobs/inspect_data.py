"""`rlhf data`"""

import numpy as np

from rlhf.config.schema import Dataset
from rlhf.data.chat import ChatFormat
from rlhf.data.corpus import Corpus, Source
from rlhf.data.encoding import Encoder, Example, sequences_of
from rlhf.errors import printable
from rlhf.models.descriptions import describe
from rlhf.types import Purpose, Tokens

_SHOWN_CHARACTERS = 2000


def show_data(spec: Dataset, purpose: Purpose, model: str) -> None:
    corpus = Corpus([Source(spec.model_copy(update={"use": "train"}))], purpose)
    description = describe(model)
    chat = description.chat_format("auto", corpus.has_conversations)
    examples, _ = corpus.split(Encoder[Example](chat, purpose, max_tokens=2**30))
    print(printable(str(corpus.tallies[0])))
    corpus.tallies[0].warn()
    if not examples:
        return
    shown = examples.first(1)[0]
    lengths = np.percentile(examples.longest, [0, 50, 95, 100]).round()
    print("Tokens: shortest {:.0f}, median {:.0f}, 95th percentile {:.0f}, longest {:.0f}".format(*lengths))
    print(printable(f"Extra columns: {', '.join(sorted(corpus.columns)) or 'none'}"))
    print(
        f"The first record, in the {chat.name} format of {model}"
        + "; [[this]] is trained on" * (purpose == "sft")
        + ":"
    )
    for rank, tokens in enumerate(sequences_of(shown), start=1):
        text = _marked(chat, shown) if isinstance(shown, Tokens) else chat.decode(list(tokens.ids), keep_special=True)
        print(f"\nRank {rank}:" if purpose == "rm" else "")
        print(printable(text if len(text) < _SHOWN_CHARACTERS else "..." + text[-_SHOWN_CHARACTERS:]))


def _marked(chat: ChatFormat, tokens: Tokens) -> str:
    trained = np.isin(np.arange(len(tokens)), tokens.targets)
    cuts = np.flatnonzero(np.diff(trained)) + 1
    pieces = [chat.decode(piece.tolist(), keep_special=True) for piece in np.split(tokens.ids, cuts)]
    return "".join(f"[[{piece}]]" if index % 2 else piece for index, piece in enumerate(pieces))
