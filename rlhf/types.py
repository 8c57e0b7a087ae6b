"""The things that flow through a run: records, tokens, prompts and metrics."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self, TypedDict, cast

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]
Json = Any  # whatever a user's file holds
Metrics = dict[str, float]
Purpose = Literal["sft", "rm", "kto", "rl"]
ON_TRAINING_DATA = "evaluated_on_training_data"  # a metric, 1 on an evaluation whose examples are not all held out
SCORES_RESET = "scores_reset"  # a metric, 1 on the first evaluation that cannot be compared with those before it
IMAGE_MARK = "<image>"


@dataclass(frozen=True)
class Image:
    """An image that is not decoded yet. Two are equal if their bytes are."""

    digest: str
    source: str | bytes = field(compare=False, repr=False)  # a file's path, or its content
    fault: str = field(default="", compare=False, repr=False)  # why it cannot be used


class PlacedImage(NamedTuple):
    """An image in a token sequence. Its slots are the tokens from `start` to `stop` that have the id at `start`."""

    image: Image
    start: int
    stop: int
    grid: tuple[int, int] | None = None  # the rows and columns of its slots, if the model numbers them so


Images = tuple[PlacedImage, ...]


def shifted(images: Iterable[PlacedImage], by: int) -> Images:
    return tuple(each._replace(start=each.start + by, stop=each.stop + by) for each in images)


class Function(TypedDict):
    name: str
    arguments: Json


class ToolCall(TypedDict, total=False):
    type: str
    function: Function
    id: str


class Message(TypedDict, total=False):
    """A message in the format of chat templates. `role` and `content` are always present."""

    role: str
    content: str
    reasoning_content: str
    tool_calls: list[ToolCall]
    tool_call_id: str
    name: str
    weight: int  # 0 for a reply that is not trained
    images: list[Image]  # one for each `IMAGE_MARK` in `content`. In a message with none, a mark is just text.


# Text alone, a message that has more than text, or several turns with the results of their tool calls between them.
Reply = str | Message | list[Message]


@dataclass
class Record:
    """One item of a data set, whatever layout it came in."""

    messages: list[Message]
    replies: list[Reply] = field(default_factory=list)  # best first
    columns: dict[str, Any] = field(default_factory=dict)
    plain: bool = False  # the source held a string, not a conversation
    among_conversations: bool = False  # some records of its run are conversations
    must_be_complete: bool = False  # it is dropped if an automatically chosen chat format would lose part of it
    context: int = 0  # how many of the messages came as the prompt, and so are not trained
    prefill: str = ""  # how the reply must start
    tools: list[Json] = field(default_factory=list)
    options: dict[str, Json] = field(default_factory=dict)  # for the chat template
    labels: list[bool] = field(default_factory=list)  # for KTO, whether each reply is desirable
    dataset: str = field(default="", compare=False)  # the name of its data set
    where: str = field(default="", compare=False)  # the file and line
    prompt_column: str = field(default="", compare=False, repr=False)  # the data's own name for a prompt that is text

    @property
    def opening(self) -> str:
        """The first user message, which every thread of a conversation tree shares."""
        return next((message["content"] for message in self.messages if message["role"] == "user"), "")

    @property
    def images(self) -> list[Image]:
        return images_of([*self.messages, *(turn for reply in self.replies for turn in as_turns(reply))])

    @property
    def tree(self) -> str:
        """Records with the same one are not independent: they share their first image, or else their opening."""
        return next((image.digest for image in images_of(self.messages)), self.opening)

    def answered(self, reply: Reply) -> "Record":
        """Returns the record with `reply` appended, after any prefill."""
        first, *others = as_turns(reply)
        first = first | {"content": self.prefill + first["content"]}
        return replace(self, messages=[*self.messages, first, *others], replies=[])


def images_of(messages: Iterable[Message]) -> list[Image]:
    return [image for message in messages for image in message.get("images", ())]


def without_images(message: Message) -> Message:
    if not message.get("images"):
        return message
    others = {key: value for key, value in message.items() if key != "images"}
    return cast(Message, others | {"content": message["content"].replace(IMAGE_MARK, "")})


def with_only_real_marks(message: Message) -> str:
    """Returns content that can be joined to a message with images, in which a mark would claim one."""
    return message["content"] if message.get("images") else message["content"].replace(IMAGE_MARK, "<image >")


def as_reply(reply: str | Message) -> Message:
    return Message(role="assistant", content=reply) if isinstance(reply, str) else reply


def call_id(index: int) -> str:
    return f"call{index:05d}"  # Mistral's templates want nine letters or digits


def numbered_calls(functions: Sequence[Function], first: int) -> list[ToolCall]:
    return [ToolCall(type="function", id=call_id(index), function=each) for index, each in enumerate(functions, first)]


def as_openai_call(call: ToolCall) -> ToolCall:
    """OpenAI writes a call's arguments as JSON text."""
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def with_openai_calls(message: Message) -> Message:
    calls = list(map(as_openai_call, message.get("tool_calls", [])))
    return message | {"tool_calls": calls} if calls else message


def as_turns(reply: Reply) -> list[Message]:
    return reply if isinstance(reply, list) else [as_reply(reply)]


def as_line(message: Message) -> str:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [f"[call] {each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})" for each in functions]
    label = "" if message["role"] == "assistant" else f"[{message['role']}] "
    return "\n".join(filter(None, [label + message["content"], *calls]))


@dataclass(frozen=True)
class Tokens:
    """A token sequence, and the positions in it that the model is asked to predict."""

    ids: Ints
    targets: Ints
    routes: Ints | None = None  # the experts that each input token must go to: [tokens, layers with experts, k]
    images: Images = ()

    @classmethod
    def of(cls, prompt: Sequence[int], response: Sequence[int] = (), images: Images = ()) -> Self:
        ids = np.array([*prompt, *response], dtype=np.int32)
        return cls(ids, np.arange(len(prompt), len(ids), dtype=np.int32), images=images)

    @property
    def steps(self) -> Ints:
        """The position of each target within its own turn."""
        starts_turn = np.diff(self.targets, prepend=-2) > 1
        return self.targets - np.maximum.accumulate(self.targets * starts_turn)

    @property
    def is_text(self) -> NDArray[np.bool_]:
        """A mask of the tokens that belong to no image."""
        mask = np.ones(len(self.ids), bool)
        for each in self.images:
            mask[each.start : each.stop] = False
        return mask

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Ranking:
    """One conversation with each of its replies, best first."""

    replies: list[Tokens]
    reply_characters: list[int]

    def __len__(self) -> int:
        return sum(map(len, self.replies))


@dataclass(frozen=True)
class Labelled(Ranking):
    """One conversation with a single reply, and its thumbs up or down."""

    is_desirable: bool


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    record: Record
    truncated: list[Message] | None = None  # the messages that `ids` hold, if some were cut
    opens_reasoning: bool = False  # the template has begun the reply's reasoning
    images: Images = ()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def text(self) -> str:
        texts = [message["content"] for message in self.record.messages]
        return "\n\n".join([*texts, self.record.prefill] if self.record.prefill else texts)

    @property
    def as_seen(self) -> "Prompt":
        """The prompt with only the text that the policy sees after truncation."""
        return replace(self, record=replace(self.record, messages=self.truncated or self.record.messages))


@dataclass
class Evaluation:
    metrics: Metrics
    eval_score: float | None  # higher is better; it picks the best checkpoint
    samples: list[dict[str, Any]] = field(default_factory=list)
    scores: list[float | None] = field(default_factory=list)  # per example; they show the noise in `eval_score`
