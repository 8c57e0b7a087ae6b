"""An ordinary agent on the OpenAI client. `python examples/calculator.py --agent` trains it."""

import json

from calculator_tool import calculator
from openai import OpenAI
from transformers.utils import get_json_schema

TOOLS = [get_json_schema(calculator)]


def run(base_url, api_key, model, messages):
    client = OpenAI(base_url=base_url, api_key=api_key)
    for _ in range(2):
        reply = client.chat.completions.create(model=model, messages=messages, tools=TOOLS).choices[0].message
        if not reply.tool_calls:
            break
        messages.append(reply)
        for call in reply.tool_calls:
            try:
                result = calculator(**json.loads(call.function.arguments))
            except (TypeError, ValueError) as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
