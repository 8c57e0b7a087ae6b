"""Environments and an agent that hand images to the policy."""

import base64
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


def looks_again(base_url, api_key, messages):
    def ask(asked):
        body = json.dumps({"messages": asked}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        with urllib.request.urlopen(request) as response:
            return [*asked, json.load(response)["choices"][0]["message"]]

    url = f"data:image/png;base64,{base64.b64encode(vision.content_of(vision.image(40))).decode()}"
    closer = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    return len(ask([*ask(messages), closer])[-1]["content"]) / 10
