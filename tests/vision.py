"""A tiny random vision-language model of each family, pictures for it, and plain transformers to compare with."""

import functools
import io
import json
from pathlib import Path
from unittest import mock

import families
import kit
import numpy as np
import PIL.Image
import torch
import transformers

from rlhf.images import from_picture
from rlhf.types import Record

NAMED = ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"]
OTHERS = ["smolvlm", "qwen2_vl", "qwen3_vl_moe", "qwen3_5_moe", "gemma4", "llava", "glm4v"]
PLAIN = ["llava", "glm4v"]
SIZES = [(40, 24), (17, 50), (32, 32), (64, 20)]

_TEXT = {
    **{"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "max_position_embeddings": 512},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.15},
    **{"vocab_size": 384, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1},
}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.15}
_QWEN = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32, "patch_size": 4}
_QWEN |= {"initializer_range": 0.15}
_QWEN3 = _QWEN | {"num_position_embeddings": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LINEAR = {"layer_types": ["linear_attention", "full_attention", "full_attention"], "linear_num_value_heads": 4}
_LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "sliding_window": 6}


def _mrope(section, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": section, **more}}


def _template(image, reply_role="assistant", after_role="\n", trim=""):
    """Like the families' own, it writes a string as it is and a list part by part."""
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for message in messages %}<|im_start|>"
        f"{{{{ '{reply_role}' if message.role == 'assistant' else message.role }}}}{after_role}"
        f"{{% if message.content is string %}}{{{{ message.content{trim} }}}}{{% else %}}"
        f"{{% for part in message.content %}}{{% if part.type == 'image' %}}{image}"
        f"{{% else %}}{{{{ part.text{trim} }}}}{{% endif %}}{{% endfor %}}{{% endif %}}"
        "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
        "<|im_end|>\n{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>{reply_role}{{{{ '\\n' }}}}{{% endif %}}"
    )


# SmolVLM's leaves out a space before an image that comes first, which truncation must not undo.
_SPACE_BEFORE_TEXT = (
    "{{ '\\n' if message.role == 'assistant' else ':' if message.content[0].type == 'image' else ': ' }}"
)
_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
_QWEN_PARTS = {
    "tokens": _QWEN_TOKENS,
    "ids": dict(zip(["vision_start", "vision_end", "image", "video"], _QWEN_TOKENS, strict=True)),
    "template": _template("<|vision_start|><|image_pad|><|vision_end|>"),
    "pixels": ("Qwen2VL", _QWEN_PIXELS),
}
_SMOL = {
    "text": {"model_type": "llama"},
    "vision": _SIGLIP,
    "outer": {"scale_factor": 2, "pad_token_id": 1},
    "tokens": ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
    + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
    "ids": {"image": "<image>"},
    "template": _template("<image>", after_role=_SPACE_BEFORE_TEXT),
    "pixels": ("Idefics3", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
    "processor": ("Idefics3", {"image_seq_len": 4}),
}
_QWEN3_VL = _QWEN_PARTS | {
    "text": _mrope([4, 2, 2], mrope_interleaved=True),
    "vision": _QWEN3 | {"deepstack_visual_indexes": [0, 1]},
    "processor": ("Qwen3VL", {}),
}
_QWEN3_5 = _QWEN3_VL | {"text": _LINEAR | _mrope([2, 1, 1], partial_rotary_factor=0.5), "vision": _QWEN3}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_GEMMA4_TOKENS = _GEMMA_TOKENS | {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
_PARTS = {
    "idefics3": _SMOL,
    "smolvlm": _SMOL,
    "qwen2_5_vl": _QWEN_PARTS
    | {"text": _mrope([2, 3, 3]), "vision": _QWEN | {"window_size": 16, "fullatt_block_indexes": [1]}}
    | {"processor": ("Qwen2_5_VL", {})},
    "qwen2_vl": _QWEN_PARTS
    | {"text": _mrope([2, 3, 3]), "vision": _QWEN | {"embed_dim": 16, "hidden_size": 32}, "processor": ("Qwen2VL", {})},
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL | {"text": _QWEN3_VL["text"] | _EXPERTS},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5 | {"text": _QWEN3_5["text"] | _EXPERTS | {"shared_expert_intermediate_size": 16}},
    "gemma3": {
        "text": _SLIDING,
        "vision": _SIGLIP | {"image_size": 32},
        "outer": {"mm_tokens_per_image": 16},
        "named": _GEMMA_TOKENS,
        "ids": {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
        "template": _template("<start_of_image>", "model", trim=" | trim"),
        "pixels": ("Gemma3", {"size": {"height": 32, "width": 32}}),
        "processor": ("Gemma3", {"image_seq_length": 16}),
    },
    "gemma4": {
        "text": _SLIDING
        | families._PER_LAYER
        | {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"], "global_head_dim": 16}
        | {"vocab_size_per_layer_input": 384, "use_bidirectional_attention": "vision"},
        "vision": _SIGLIP | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 128},
        "named": _GEMMA4_TOKENS,
        "tokens": ["<|video|>"],
        "ids": {"image": "<image_soft_token>", "audio": "<audio>", "video": "<|video|>"},
        "template": _template("<image_soft_token>", "model"),
        "pixels": ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
        "processor": ("Gemma4", {}),
    },
    "llava": {
        "text": {"model_type": "llama"},
        "vision": _SIGLIP | {"model_type": "clip_vision_model"},
        "outer": {"vision_feature_layer": -1},
        "tokens": ["<image>"],
        "ids": {"image": "<image>"},
        # Like LLaVA's own, it skips a content that is a string.
        "template": _template("<image>").replace("{{ message.content }}", ""),
        "pixels": ("CLIP", {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}),
        "processor": (
            "Llava",
            {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        ),
    },
    "glm4v": {
        "text": _mrope([2, 1, 1], partial_rotary_factor=0.5),
        "vision": _QWEN | {"image_size": 16},
        "tokens": [f"<|{edge}{kind}|>" for kind in ("image", "video") for edge in ("", "begin_of_", "end_of_")],
        "ids": {"image": "<|image|>", "video": "<|video|>"},
        "template": _template("<|begin_of_image|><|image|><|end_of_image|>"),
        "pixels": ("Glm4v", _QWEN_PIXELS),
        "processor": ("Glm4v", {}),
    },
}


def make_vision_model(folder, kind, seed=0, **text_changes):
    parts, folder = _PARTS[kind], Path(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=kit.make_tokenizer().backend_tokenizer, eos_token=kit.EOS, **parts.get("named", {})
    )
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>", *parts.get("tokens", ())]})
    tokenizer.add_tokens(["\n\n", "\n\n\n"])  # as in Gemma's, where an image's newlines join the one before them
    tokenizer.chat_template = parts["template"]
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in parts["ids"].items()}
    nested = {"text_config": _TEXT | parts["text"] | text_changes, "vision_config": dict(parts["vision"])}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **nested | parts.get("outer", {}) | ids)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():  # zeros and ones would hide a mistake
        weight.data += 0.1 * torch.randn_like(weight) if weight.ndim == 1 or not weight.any() else 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (pixels, pixel_options), (processor, options) = parts["pixels"], parts["processor"]
    getattr(transformers, f"{pixels}ImageProcessorPil")(**pixel_options).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(options | {"processor_class": f"{processor}Processor"}))
    if kind == "gemma4":
        transformers.Gemma4AudioFeatureExtractor().to_json_file(audio := folder / "audio.json")
        own = json.loads((folder / "processor_config.json").read_text())
        (folder / "processor_config.json").write_text(
            json.dumps(own | {"feature_extractor": json.loads(audio.read_text())})
        )
    return str(folder)


def own_processor(folder):
    """transformers' own, with a stand-in for the video processor, which needs torchvision."""
    settings = json.loads(Path(folder, "processor_config.json").read_text())
    kind = getattr(transformers, settings["processor_class"])
    video = {"video_processor": ""} if "video_processor" in kind.get_attributes() else {}
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind.from_pretrained(folder, **video)


def own_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def own_inputs(processor, messages, add_generation_prompt=False):
    """`messages` are ours, and go to the processor as typed parts."""
    typed, pictures = [], []
    for message in messages:
        parts = []
        for index, text in enumerate(message["content"].split("<image>")):
            parts += [{"type": "image"}] * bool(index) + [{"type": "text", "text": text}] * bool(text)
        typed.append({"role": message["role"], "content": parts})
        pictures += [PIL.Image.open(io.BytesIO(content_of(each))).convert("RGB") for each in message.get("images", ())]
    text = processor.apply_chat_template(typed, add_generation_prompt=add_generation_prompt)
    return dict(processor(text=[text], images=[pictures] if pictures else None, return_tensors="pt", padding=False))


def own_logprobs(model, inputs, targets, vocabulary):
    logits = model(**inputs, use_cache=False).logits[0, targets - 1, :vocabulary]
    return logits.log_softmax(-1).gather(1, inputs["input_ids"][0, targets, None])[:, 0]


def with_ids(inputs, ids):
    """Returns the inputs of a prompt, continued to `ids` with text."""
    added = len(ids) - inputs["input_ids"].shape[1]
    longer = {name: torch.nn.functional.pad(value, (0, added)) for name, value in inputs.items() if "type_ids" in name}
    return (
        inputs
        | longer
        | {"input_ids": torch.tensor([list(ids)]).long(), "attention_mask": torch.ones(1, len(ids)).long()}
    )


def content_of(image):
    return image.source if isinstance(image.source, bytes) else Path(image.source).read_bytes()


def picture(seed, size=None):
    width, height = size or SIZES[seed % len(SIZES)]
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


@functools.cache
def image(seed, size=None):
    return from_picture(picture(seed, size))


def user(text, *seeds):
    return {"role": "user", "content": text} | ({"images": list(map(image, seeds))} if seeds else {})


def reply(text):
    return {"role": "assistant", "content": text}


def conversations():
    """None, one and several images. Two differ only in their image, and two only in their reply."""
    return [
        Record([user("No picture here"), reply("the story is good")]),
        Record([user("<image>What is it?", 0), reply("a good film")]),
        Record([user("<image>What is it?", 4), reply("a good film")]),
        Record([user("<image>What is it?", 0), reply("a bad one")]),
        Record([user("Compare <image> with <image><image>", 1, 2, 1), reply("alike")]),
        Record([user("<image>", 3), reply("a cat"), user("And this? <image>", 2), reply("a dog, I think")]),
    ]


def write_data(folder, trainer="rl", count=12, every=3):
    """Returns a file whose records have none, one or two pictures. With `every`, only some have none."""
    folder = Path(folder)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    rows = []
    for index in range(count):
        names = [f"pictures/{index}-{number}.png" for number in range(index % every if every else 1)]
        for number, name in enumerate(names):
            picture(2 * index + number).save(folder / name)
        row = {"prompt": "<image>" * len(names) + (kit.PROMPTS[index][:20] if not names else "What is it?")}
        row |= {"completion": " good" * (1 + index % 3)} if trainer in ("sft", "distill") else {}
        row |= {"chosen": "the story", "rejected": "zzz" * (1 + index % 3)} if trainer in ("rm", "dpo") else {}
        rows.append(row | {"images": names})
    return kit.write_lines(folder / f"{trainer}.jsonl", rows)
