"""Agents for the tests that train. They use plain HTTP, since building a client takes longer than a tiny rollout."""

import json
import random
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MOVES = ["extend", "rewrite", "branch", "retry", "fresh", "stop early", "two replies", "together"]
MORE = {"role": "user", "content": "Go"}


def follows(base_url, api_key, messages, moves):
    """Makes a call and then each move. Its part `tokens` is how many the endpoint says that it sampled."""
    counts, conversations = [], []

    def ask(asked, **fields):
        body = json.dumps({"messages": asked, **fields}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        with urllib.request.urlopen(request) as response:
            result = json.load(response)
        counts.append(result["usage"]["completion_tokens"])
        conversations.extend([*asked, choice["message"]] for choice in result["choices"])

    ask(messages)
    for move in moves:
        *asked, reply = last = conversations[-1]
        match move:
            case "extend":
                ask([*last, MORE])
            case "rewrite":
                ask([*asked, reply | {"content": "Edited"}, MORE])
            case "branch":
                ask([*conversations[0], MORE])
            case "retry":
                ask(asked)
            case "fresh":
                ask([MORE])
            case "stop early":
                ask([*last, MORE], stop=["e", "t"], max_tokens=3)
            case "two replies":
                ask([*last, MORE], n=2)
            case "together":
                with ThreadPoolExecutor() as pool:
                    list(pool.map(ask, [[*last, MORE], [MORE]]))
    letters = sum(conversation[-1]["content"].count("e") for conversation in conversations)
    return {"score": letters + len(conversations[-1][-1]["content"]) / 10, "tokens": sum(counts)}


def wanders(base_url, api_key, messages, prompt):
    """Its moves depend on the prompt alone, and never race, so a run is reproducible."""
    return follows(base_url, api_key, messages, ["extend", *random.Random(prompt).choices(MOVES[:-1], k=2)])


def stumbles(base_url, api_key, messages, prompt):
    """It fails on some prompts: before its first call on some of those, and after its last on the rest."""
    fate = random.Random(prompt).random()
    result = fate < 0.15 or wanders(base_url, api_key, messages, prompt)
    if fate < 0.3:
        raise ValueError("<b>Lost</b>")
    return result


def obeys_files(base_url, api_key, messages, prompt):
    if Path("break").exists():
        follows(base_url, api_key, messages, [])
        raise ConnectionError("The database is down")
    while Path("stall").exists() and Path("run/checkpoints/000002").exists():
        Path("stalled").touch()
        time.sleep(0.01)
    return wanders(base_url, api_key, messages, prompt)


def by_position(outputs):
    return [index / 10 for index in range(len(outputs))]


def counted_advantage(episodes, settings):
    from rlhf.algorithms.rl.advantages import from_critic

    assert all(len(episode.rewards) for episode in episodes)
    for episode in (episode for episode in episodes if episode.score.scored):
        assert episode.score.parts["agent/tokens"] == len(episode.tokens.targets) == len(episode.logprobs)
    return from_critic(episodes, settings)
