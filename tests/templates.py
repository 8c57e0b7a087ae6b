"""Chat templates of each shape that real models have, and a tokenizer of single bytes to go with them."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CONTROLS = ["<|open|>", "<|close|>", "<|said|>", "<|human|>", "<|bot|>", "<|result|>", "<|done|>", "<|eod|>", "<|go|>"]

_TOOLS = "{% if tools %}<|open|>system\n{{ tools | tojson }}<|close|>\n{% endif %}"
_CALLS = "{% for call in m.tool_calls or [] %}CALL {{ call.function | tojson }}{% endfor %}"
_THOUGHT = "{{ m.reasoning_content or m.content.rpartition('</think>')[0].rpartition('<think>')[2] }}"
_ANSWER = "{{ m.content.rpartition('</think>')[2] }}"
_WHOLE = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"


def _turns(reply=_WHOLE, end="<|close|>", other="{{ m.content }}", opening="", start=""):
    return (
        start + _TOOLS + "{% for m in messages %}<|open|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}" + reply + _CALLS + end + "{% else %}" + other + "<|close|>{% endif %}"
        "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n" + opening + "{% endif %}"
    )


SHAPES = {
    "plain turns": _turns(),
    "start token": _turns(start="{{ bos_token }}"),
    "trims": _turns("{{ m.content | trim }}", other="{{ m.content | trim }}"),
    "keeps the last reasoning": _turns(
        "{% if loop.last %}<think>" + _THOUGHT + "</think>{% endif %}" + _ANSWER,
        opening="{% if enable_thinking is false %}<think></think>{% endif %}",
    ),
    "opens the reasoning and drops it": _turns(_ANSWER, opening="<think>"),
    "two closing tokens": _turns(end="<|said|><|close|>"),
    "ends the last turn otherwise": _turns(end="{{ '<|done|>' if loop.last else '<|close|>' }}"),
    "closes its reasoning like a turn": _turns(
        "{% if m.reasoning_content %}{{ m.reasoning_content }}<|close|><|open|>final {% endif %}{{ m.content }}",
        end="{{ '<|done|>' if loop.last else '<|close|>' }}",
    ),
    "quotes results": _turns(other="{{ m.content | tojson if m.role == 'tool' else m.content }}"),
    "own marks": _turns("{% generation %}" + _WHOLE, end="<|close|>{% endgeneration %}"),
    "own marks without the end": _turns("{% generation %}" + _WHOLE, end="{% endgeneration %}<|close|>"),
    "no turn end": "{{ tools | tojson if tools }}{% for m in messages %}"
    "{{ {'assistant': '<|bot|>', 'tool': '<|result|>'}.get(m.role, '<|human|>') }}" + _WHOLE + _CALLS + "{% endfor %}"
    "{% if add_generation_prompt %}<|bot|>{% endif %}",
    "system in the last question": "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}"
    + _WHOLE
    + _CALLS
    + "<|close|>{% else %}[Q]"
    "{% if m.role == 'user' and 'user' not in messages[loop.index + (messages[0].role == 'system'):] "
    "| map(attribute='role') %}"
    "{{ messages[0].content if messages[0].role == 'system' }}{{ tools | tojson if tools }}{% endif %}"
    "{{ m.content }}[/Q]{% endif %}{% endfor %}",
}


def tokenizer(shape="plain turns", eos="<|close|>"):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(CONTROLS)
    start = [("<|go|>", backend.token_to_id("<|go|>"))]
    backend.post_processor = processors.TemplateProcessing(single="<|go|> $A", special_tokens=start)
    result = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, bos_token="<|go|>")
    result.chat_template = SHAPES.get(shape, shape)
    return result
