"""Environments and an agent that hand images to the policy."""

import base64
import functools
import json
import urllib.request

import vision


class Screens:
    def reset(self, images):
        self.turn = len(images)
        return ["Look:", vision.picture(20 + self.turn)]

    def step(self, reply):
        self.turn += 1
        return {"screen": vision.picture(30 + self.turn), "tag": "<image>"}, len(reply) / 10, False


def _ask(base_url, api_key, messages):
    body = json.dumps({"messages": messages}).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
    with urllib.request.urlopen(request) as response:
        return [*messages, json.load(response)["choices"][0]["message"]]


def asks_blindly(base_url, api_key, prompt):
    return len(_ask(base_url, api_key, [{"role": "user", "content": prompt}]))


def looks_again(base_url, api_key, messages):
    ask = functools.partial(_ask, base_url, api_key)
    url = f"data:image/png;base64,{base64.b64encode(vision.content_of(vision.image(40))).decode()}"
    closer = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    return len(ask([*ask(messages), closer])[-1]["content"]) / 10
