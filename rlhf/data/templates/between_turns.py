"""Builds the tokens between one policy turn and the next.

A conversation is never re-rendered, since a template may rewrite its earlier turns. Instead, the text that follows a
reply is taken from a short dummy conversation, and appended to the sampled ids.
"""

from collections.abc import Sequence
from dataclasses import replace

from rlhf.data.readers.cells import LeftOut
from rlhf.data.templates.chat import ChatFormat
from rlhf.data.templates.drafts import Draft, Encoded
from rlhf.data.templates.rendering import Rendering
from rlhf.data.templates.template import any_of
from rlhf.types import IMAGE_MARK, Images, Message, Record, ToolCall, as_reply, shifted

_QUESTION = Message(role="user", content="Question")
_CHARACTERS_PER_TOKEN = 64  # an upper bound, used to truncate a huge output before it is tokenized


class BetweenTurns:
    def __init__(self, chat: ChatFormat) -> None:
        self.chat = chat
        # This includes tags such as `</tool_response>`, which are not special but would let a tool forge a turn.
        self._control = any_of({*chat.control_ids, *chat.template.own_tokens})

    def tokens(self, prompt: Record, last_id: int, observations: Sequence[Message]) -> tuple[list[int], Images]:
        """Returns the tokens from a turn that ended in `last_id` to the start of the next. Closes an open turn."""
        images = self.chat.expansions(Record(list(observations), where="An observation"))
        if not self.chat.templated:
            text = "".join(f"\n\n{message['content']}" for message in observations) + "\n\n"
            return self.chat.literal(text).ids, ()
        rendering = self._rendering(prompt, [_QUESTION, _reply_before(observations), *observations])
        _, closing, rest = rendering.around(1)
        draft = self.chat.with_images(Draft(closing + rest, [], list, set(), rendering.escape), images)
        pieces = draft.text.split(rendering.escape)  # encoded separately, so that no control token can form
        drafts = [Draft(piece, [], list, set(), rendering.escape) for piece in pieces]
        ids = [token for encoded in self.chat.encode(drafts) for token in encoded.ids]
        ids = ids[1:] if closing and ids[0] == last_id else ids
        return ids, Encoded(draft, ids, int).images

    def extend(
        self, prompt: Record, so_far: list[int], images: Images, observations: Sequence[Message]
    ) -> tuple[list[int], Images]:
        """Returns the next turn's prompt and its images."""
        ids, added = self.tokens(prompt, so_far[-1], observations)
        return [*so_far, *ids], (*images, *shifted(added, len(so_far)))

    def check(self, prompt: Record, observations: Sequence[Message]) -> None:
        """Raises `LeftOut` unless the dummy conversation ends in the same text as a longer one."""
        if not self.chat.templated:
            return
        exchange = [_reply_before(observations), *observations]
        short, longer = (self._rendering(prompt, [_QUESTION, *exchange * count]) for count in (1, 3))
        longer.check_complete()
        _, closing, rest = short.around(1)
        if not rest or not longer.text.endswith(closing + rest):
            raise LeftOut("what the chat template writes between two turns depends on the turns before them")

    def shortened(self, text: str, limit: int) -> str:
        """Truncates an observation to `limit` tokens, and appends a note if it was longer."""
        text = text.encode(errors="replace").decode()  # tokenizers reject unpaired surrogates
        start = text[: limit * _CHARACTERS_PER_TOKEN]
        offsets = self.chat.literal(start).offsets
        kept = start[: offsets[limit][0]] if len(offsets) > limit else start
        return text if kept == text else f"{kept}\n[{len(text) - len(kept)} more characters were cut]"

    def shortened_content(self, message: Message, limit: int) -> str:
        """Images do not count, and are all kept. The stretches of text between them share the limit."""
        parts = message["content"].split(IMAGE_MARK) if message.get("images") else [message["content"]]
        share = max(1, limit // max(1, sum(map(bool, parts))))
        return IMAGE_MARK.join(self.shortened(part, share) for part in parts)

    def _rendering(self, prompt: Record, messages: list[Message]) -> Rendering:
        # Some templates list the tools before the latest user message. Here they must stay in their first position.
        tools = prompt.tools if messages[-1]["role"] == "tool" else []
        record = replace(prompt, messages=messages, tools=tools, prefill="")
        return Rendering(self.chat.template, record, "new reply", self._control)


def _reply_before(observations: Sequence[Message]) -> Message:
    calls = [
        ToolCall(type="function", id=result["tool_call_id"], function={"name": result["name"], "arguments": {}})
        for result in observations
        if result["role"] == "tool"
    ]
    return Message(role="assistant", content="", tool_calls=calls) if calls else as_reply("Reply")
