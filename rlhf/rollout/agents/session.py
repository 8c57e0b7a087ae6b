"""One rollout's requests. One that extends an earlier reply goes on from its ids, and any other starts a segment."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from reward_models.contract import Sample, Turns
from rlhf.config.schema import Sampling
from rlhf.rollout.agents.inbox import Inbox, Slot
from rlhf.rollout.agents.prompter import Prompter
from rlhf.rollout.agents.requests import ApiError, Reply, Request, rollout_ended
from rlhf.rollout.sampling import Response
from rlhf.rollout.transcript import Transcript
from rlhf.types import Images, Json, Message, Prompt, Record


@dataclass(eq=False)
class Call:
    """A request with one reply."""

    request: Request
    turn: Response
    slot: Slot  # the calls of a segment share one
    parent: "Call | None"  # the call whose ids this one goes on from
    forced: int  # how many of the prompt's last ids start a required tool call
    answer: asyncio.Future[Reply | None] = field(default_factory=asyncio.Future)  # None if the rollout ended first
    message: Message = field(default_factory=Message)

    @property
    def root(self) -> "Call":
        call = self
        while call.parent:
            call = call.parent
        return call

    @property
    def conversation(self) -> list[Message]:
        """The messages as the policy saw them, with any reasoning that the agent did not send back."""
        messages, call = [*self.request.messages, self.message], self.parent
        while call:
            messages[len(call.request.messages)], call = call.message, call.parent
        return messages


class Session:
    """It is used only on the endpoint's event loop."""

    def __init__(
        self,
        prompter: Prompter,
        settings: Sampling,
        prompt: Prompt,
        generator: np.random.Generator,
        inbox: Inbox,
        number: int,
    ) -> None:
        """`number` is the rollout's position in its batch."""
        self.prompter, self.settings, self.prompt, self.generator = prompter, settings, prompt, generator
        self.inbox, self.number, self.record = inbox, number, Turns()
        self.calls: list[Call] = []
        self.refusal: ApiError | None = None  # of the latest request
        self.stored: dict[str, Json] = {}  # for the Responses API
        self.on_waiting: Callable[[bool], None] = lambda is_waiting: None  # whether a request is open
        self._open, self._is_closed = 0, False

    def ask(self, request: Request) -> list[asyncio.Future[Reply | None]]:
        """Queues the request's replies for the sampler. Raises `ApiError`."""
        if self._is_closed:
            raise rollout_ended()
        if len(self.calls) + request.count > self.settings.max_turns:
            raise ApiError(
                f"The rollout has had its {self.settings.max_turns} replies (`sampling.max_turns`).", None, "max_turns"
            )
        self.prompter.check(request)
        parent, ids, images, forced = self._prompt_for(request)
        limit, self.refusal = min(self.prompter.max_tokens - len(ids), request.max_tokens or 2**31), None
        if not self._open:
            self.on_waiting(True)
        self._open += request.count
        for _ in range(request.count):
            # Each turn gets a new generator, since how many numbers the last one drew depends on the batch.
            generator = self.generator.spawn(1)[0] if self.calls else self.generator
            turn = Response(ids, generator, limit=limit, stop=request.stop, images=images)
            slot = parent.slot if parent and parent.slot.turn is parent.turn else Slot(self.number, turn)
            self.calls.append(call := Call(request, turn, slot, parent, forced))
            self.inbox.put(slot, turn).add_done_callback(lambda _, call=call: self._deliver(call))  # type: ignore[misc]
        return [call.answer for call in self.calls[-request.count :]]

    def close(self) -> None:
        """A reply that is not finished by now is dropped, since it had no part in the reward."""
        self._is_closed = True
        self.inbox.release({call.slot for call in self.calls})
        for call in self.calls:
            if not call.answer.done():
                call.answer.set_result(None)

    def transcript(self, reward: Json, failure: tuple[str, str] | None) -> Transcript:
        """`failure` is the ending and the cause, if the agent did not return."""
        # Segments are in the order of their last calls, so the reward lands on the episode's last token.
        answered = [call for call in self.calls if call.message]
        last_of = {call.slot: index for index, call in enumerate(answered)}
        calls, record = sorted(answered, key=lambda call: last_of[call.slot]), self.record
        turns = [call.turn for call in calls]
        record.lengths, record.texts = [len(turn.ids) for turn in turns], [turn.text for turn in turns]
        record.events["segments"], record.agent_reward = len(last_of), reward
        if not calls:
            record.ending, record.failure = failure or ("error", "it ended without a reply from the endpoint")
            return Transcript([], Sample(self.prompt, "", [], False, turns=record))
        if self.prompt.images and not any(turn.images for turn in turns):
            failure = failure or ("error", "it sent none of its record's images. Pass on its `messages` or `images`")
        limit = self._limit_reached(calls[-1])
        record.ending, record.failure = failure or (limit or "answered", "")
        parents, root = {call.parent for call in calls}, calls[-1].root
        record.earlier = [call.conversation for call in calls[:-1] if call not in parents]
        record.messages = calls[-1].conversation[len(root.request.messages) :]
        ids = list(itertools.chain.from_iterable(turn.ids for turn in turns))
        sample = Sample(self._prompt_of(root, calls[-1]), turns[-1].text, ids, not (limit or failure), turns=record)
        return Transcript(turns, sample)

    def _prompt_for(self, request: Request) -> tuple[Call | None, list[int], Images, int]:
        """Returns the call that the request extends, the prompt's ids and images, and how many ids force a call."""
        prompter, record = self.prompter, self._record_of(request)
        extended = [call for call in reversed(self.calls) if self._is_extended(call, request)]
        parent = max(extended, key=lambda call: len(call.request.messages), default=None)
        found = parent and prompter.extended(parent.turn, record, request.messages[len(parent.request.messages) + 1 :])
        if not found or len(found[0]) >= prompter.max_tokens:  # it may still fit without the reasoning in those ids
            parent, found = None, prompter.rendered(record)
        ids, images = found
        forced = prompter.forced_start(request, ids)
        if (length := len(ids) + len(forced)) >= prompter.max_tokens:
            raise ApiError(  # frameworks look for the code, in its field or in the text, or for OpenAI's words
                f"This model's maximum context length is {prompter.max_tokens} tokens. However, your messages resulted "
                f"in {length} tokens. Please reduce the length of the messages, or raise "
                "`sampling.max_episode_tokens` (context_length_exceeded).",
                "messages",
                "context_length_exceeded",
            )
        return parent, ids + forced, images, len(forced)

    def _is_extended(self, call: Call, request: Request) -> bool:
        before, count = call.request, len(call.request.messages)
        return (
            bool(call.message)
            and len(request.messages) > count
            and (before.tools, before.options) == (request.tools, request.options)
            and self._is_echo(request.messages[count], _as_sent(call))
            and all(map(self._is_echo, request.messages, before.messages))
        )

    def _is_echo(self, message: Message, original: Message) -> bool:
        """Clients trim a reply, write its JSON again, rename its calls and drop its reasoning. None of that counts."""
        if message == original or not message["role"] == original["role"] == "assistant":
            return all(message.get(key) == original.get(key) for key in ("role", "content", "name", "images"))
        (thought, *rest), (original_thought, *original_rest) = map(self._essentials, (message, original))
        return rest == original_rest and thought in ("", original_thought)

    def _essentials(self, reply: Message) -> tuple[str, str, Sequence[Json]]:
        thought, answer = self.prompter.split(reply["content"])
        calls = [call["function"] for call in reply.get("tool_calls", ())]
        return reply.get("reasoning_content", thought).strip(), answer.strip(), calls

    def _deliver(self, call: Call) -> None:
        if self._is_closed:
            return
        self._open -= 1
        if not self._open:
            self.on_waiting(False)
        try:
            call.message, reply = self.prompter.reply(call.request, call.turn, call.forced, self.record.events)
            call.answer.set_result(reply)
        except Exception as error:  # or the agent would wait for ever
            call.answer.set_exception(error)

    def _limit_reached(self, last: Call) -> str | None:
        if self.refusal and self.refusal.code in ("max_turns", "context_length_exceeded"):
            return "max_turns" if self.refusal.code == "max_turns" else "max_episode_tokens"
        limit = last.turn.limit_reached(self.prompter.max_tokens)
        is_own_choice = len(last.turn.ids) == last.request.max_tokens  # as for a reply of one letter
        return None if limit == "max_new_tokens" and is_own_choice else limit

    def _record_of(self, request: Request) -> Record:
        own = self.prompt.record
        is_plain, options = own.plain and request.messages == own.messages, own.options | request.options
        return replace(own, messages=request.messages, tools=request.tools, options=options, plain=is_plain)

    def _prompt_of(self, root: Call, last: Call) -> Prompt:
        ids = list(root.turn.prompt[: len(root.turn.prompt) - root.forced])
        opens_reasoning = self.prompter.chat.opens_reasoning(last.turn.prompt)
        return Prompt(ids, self._record_of(root.request), opens_reasoning=opens_reasoning, images=root.turn.images)


def _as_sent(call: Call) -> Message:
    reply = call.answer.result()
    assert reply
    return Message(role="assistant", content=reply.content, reasoning_content=reply.reasoning, tool_calls=reply.calls)
