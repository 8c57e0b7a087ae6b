"""Runs agents against the real endpoint, with a sampler that says what the test tells it to."""

import json
import urllib.request
from collections import Counter
from contextlib import closing
from urllib.error import HTTPError

import numpy as np
import templates

from rlhf.config import load_config
from rlhf.data.encoding import Encoder
from rlhf.data.templates.chat import ChatFormat
from rlhf.rollout.agents.runner import AgentRunner
from rlhf.rollout.sampling import Response, Sampler
from rlhf.types import Record

CHATS = {shape: ChatFormat(templates.tokenizer(shape)) for shape in templates.SHAPES}
HI = [{"role": "user", "content": "Hi"}]
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
ADD = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": NUMBERS}}
CALL = 'CALL {"arguments":{"b":3,   "a":2}, "name":"add"}'  # no client writes it back like this


class Scripted(Sampler):
    """`script` is a list of replies, or a function from a prompt's text to its reply."""

    def __init__(self, chat, settings, script):
        super().__init__(chat, chat.turn_end_ids, settings, 1)
        replies = None if callable(script) else iter(script)
        self.chat, self.reply_to, self.batches = chat, (lambda text: next(replies)) if replies else script, []

    def generate(self, prompts, generators, poll):
        self.batches.append(len(prompts))
        replies = [self.reply_to(self.chat.decode(prompt, keep_special=True)) for prompt in prompts]
        said = [[*self.chat.with_control_tokens(reply).ids, self.chat.turn_end_ids[0]] for reply in replies]
        limit = self.settings.max_new_tokens
        return [
            Response(prompt, None, ids[:limit], [-1.0] * len(ids[:limit]), ending="length" if ids[limit:] else "eos")
            for prompt, ids in zip(prompts, said, strict=True)
        ]


def play(agent, script=lambda text: "Hello.", count=1, shape="plain turns", values=(), **sampling):
    """Returns the transcripts. `shape` may be a chat format. Each record has its position as the column `number`."""
    is_function, chat = callable(agent), CHATS.get(shape, shape)
    limits = {"max_prompt_tokens": 2000, "max_new_tokens": 500} | sampling
    config = load_config([{"agent": "own" if is_function else agent, "sampling": limits, **dict(values)}])
    encoder, rows = Encoder(chat, "rl", 2000), [Record(HI, columns={"number": index}) for index in range(count)]
    with closing(AgentRunner(config, encoder, None, ["number"], {"own": agent})) as runner:
        play.sampler = Scripted(chat, config.sampling, script)
        prompts = [encoder(row, Counter())[0] for row in rows]
        return runner.run(play.sampler, prompts, [np.random.default_rng(index) for index in range(count)])[0]


def succeed(agent, *arguments, **options):
    """Returns the only transcript. An `assert` in the agent fails the test."""
    (transcript,) = play(agent, *arguments, **options)
    assert not transcript.sample.failure, transcript.sample.failure
    return transcript


def post(base_url, api_key, body, path="/chat/completions"):
    """Returns the status and the JSON, without a client that takes long to build or retries."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    request = urllib.request.Request(base_url + path, data, {"Authorization": f"Bearer {api_key}"})
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, json.load(response)
    except HTTPError as error:
        return error.code, json.load(error)


def ask(base_url, api_key, messages=HI, **fields):
    status, result = post(base_url, api_key, {"messages": messages, **fields})
    assert status == 200, result
    return result["choices"][0]["message"]


def trained_texts(transcript, shape="plain turns"):
    """For each segment, the text of its trained ids."""
    return [CHATS[shape].decode(each.tokens.ids[each.tokens.targets].tolist()) for each in transcript.segments]
