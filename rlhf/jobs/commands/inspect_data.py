"""`rlhf data`"""

import re
from functools import partial

import numpy as np

from rlhf.config.schema import Config
from rlhf.data.corpus import Corpus, Source
from rlhf.data.encoding import Encoder, Example, sequences_of
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import printable
from rlhf.jobs.preflight.defaults import Defaults, report_choices
from rlhf.models.io.descriptions import describe
from rlhf.types import Labelled, Purpose, Record, Tokens, as_turns

_SHOWN_CHARACTERS = 1000  # at each end
_PLACEHOLDER_MODEL = "EleutherAI/pythia-70m"
_VISION_PLACEHOLDER = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The placeholder model's format has no tools or reasoning, so records that have them use this template.
_FULL_TEMPLATE = (
    "{% if tools %}[tools] {{ tools | tojson }}{{ eos_token }}\n{% endif %}"
    "{% for message in messages %}[{{ message.role }}]\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}[call] {{ call.function | tojson }}{% endfor %}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


def show_data(config: Config, purpose: Purpose, model: str | None) -> None:
    """Prints the config's one data set, as a run on `model` would tokenize and truncate it."""
    corpus = Corpus([Source(config.datasets[0].model_copy(update={"use": "train"}))], purpose)
    description = describe(model or (_VISION_PLACEHOLDER if corpus.has_images else _PLACEHOLDER_MODEL))
    description.image_options = config.model.image_options
    if not (model or corpus.has_images) and any(map(_has_more_than_text, corpus.first_records(1000))):
        description.tokenizer.chat_template = _FULL_TEMPLATE
    template = description.image_template() if corpus.has_images else None
    chat = description.chat_format("auto", corpus.has_conversations, template=template)
    defaults = Defaults(config, description, chat, corpus)
    if purpose == "rl":
        defaults.for_sampling()
    else:
        defaults.for_examples(is_plain_text=not corpus.has_conversations)
    report_choices(defaults.choices)
    config = defaults.config
    limit = config.sampling.max_prompt_tokens if purpose == "rl" else config.train.max_tokens
    examples, _ = corpus.split(Encoder[Example](chat, purpose, limit, side=config.train.truncation_side))
    print(printable(str(corpus.tallies[0])))
    corpus.tallies[0].warn()
    if not examples:
        return
    shown = examples.first(1)[0]
    lengths = np.percentile(examples.longest, [0, 50, 95, 100]).round()
    print("Tokens: shortest {:.0f}, median {:.0f}, 95th percentile {:.0f}, longest {:.0f}".format(*lengths))
    print(printable(f"Extra columns: {', '.join(sorted(corpus.columns)) or 'none'}"))
    legend = "; [[this]] is trained on" if purpose == "sft" else ""
    print(f"The first record, in the {chat.name} format of {model or 'a placeholder for --model'}{legend}:")
    for rank, tokens in enumerate(sequences_of(shown), start=1):
        text = _marked(chat, shown) if isinstance(shown, Tokens) else chat.decode(list(tokens.ids), keep_special=True)
        for slot in {chat.decode([int(tokens.ids[each.start])], keep_special=True) for each in tokens.images}:
            text = re.sub(f"(?:{re.escape(slot)})+", partial(_counted, slot), text)
        print(f"\nRank {rank}:" if purpose == "rm" else "")
        if isinstance(shown, Labelled):
            print("Desirable:" if shown.is_desirable else "Undesirable:")
        if (hidden := len(text) - 2 * _SHOWN_CHARACTERS) > 0:
            note = f"\n(... {hidden:,} characters that the model gets are not shown ...)\n"
            text = text[:_SHOWN_CHARACTERS] + note + text[-_SHOWN_CHARACTERS:]
        print(printable(text))


def _counted(slot: str, run: re.Match[str]) -> str:
    return f"({len(run[0]) // len(slot):,} x {slot})"


def _has_more_than_text(record: Record) -> bool:
    messages = [*record.messages, *(turn for reply in record.replies for turn in as_turns(reply))]
    return bool(record.tools) or any(message.keys() & {"tool_calls", "reasoning_content"} for message in messages)


def _marked(chat: ChatFormat, tokens: Tokens) -> str:
    trained = np.isin(np.arange(len(tokens)), tokens.targets)
    cuts = np.flatnonzero(np.diff(trained)) + 1
    pieces = [chat.decode(piece.tolist(), keep_special=True) for piece in np.split(tokens.ids, cuts)]
    return "".join(f"[[{piece}]]" if index % 2 else piece for index, piece in enumerate(pieces))
