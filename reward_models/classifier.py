"""Any Hugging Face sequence classifier, or an Open-Assistant reward model, as a scorer."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from reward_models import verdict
from reward_models.contract import RewardContext, Sample
from rlhf.backends import backend_for
from rlhf.backends.attention import by_similar_length
from rlhf.backends.out_of_memory import each_batch
from rlhf.config.fields import AUTO
from rlhf.config.rewards.model import ModelReward, TokenizedReward
from rlhf.config.schema import Memory
from rlhf.data.batching import by_token_budget
from rlhf.data.readers.cells import LeftOut
from rlhf.data.templates.chat import ChatFormat
from rlhf.data.templates.images import Processor
from rlhf.data.templates.rendering import Rendering
from rlhf.data.templates.template import any_of
from rlhf.errors import InputError, suggest
from rlhf.models.io.descriptions import describe
from rlhf.models.io.frozen_precision import frozen_options, probe_texts, stored_dtype
from rlhf.models.io.loading import as_scalar_model, cast_weights, check_family, load_classifier
from rlhf.models.scalar import ScalarModel
from rlhf.models.weights.offload import FrozenModel
from rlhf.models.weights.precision import FP32, Precision, choose, error_of
from rlhf.types import (
    Images,
    Ints,
    Message,
    Record,
    ToolCall,
    as_line,
    as_reply,
    images_of,
    with_only_real_marks,
    without_images,
)

log = logging.getLogger("rlhf.rewards")


class Rendered(NamedTuple):
    ids: Ints
    segments: Ints
    images: Images


class Renderer:
    """Tokenizes samples for a reward model. It starts from text, never from the policy's token ids."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        spec: TokenizedReward,
        context: int | None,
        always_ends: bool = False,
        processor: Processor | None = None,
    ) -> None:
        """With `always_ends`, even a truncated response is followed by EOS."""
        self.chat, self.input = ChatFormat(tokenizer, processor=processor), spec.input
        self.always_ends = always_ends or spec.append_eos
        self.limit, self.may_cut = min(spec.max_tokens or 2**31, context or 2**31), bool(spec.max_tokens)
        self.has_segments = spec.input == "pair" and "token_type_ids" in tokenizer.model_input_names
        self.uses_template = self.chat.templated and spec.input == "sample"
        self._has_cut = self._has_dropped_images = False

    def __call__(self, sample: Sample) -> Rendered:
        """Truncation keeps part of the prompt and the start of the response."""
        images: Images = ()
        if self.input != "output" and sample.images and not (self._has_dropped_images or self.sees_images):
            self._has_dropped_images = True
            name = self.chat.tokenizer.name_or_path
            log.warning("The reward model %s reads only text, so it scores responses without their images.", name)
        if self.input == "sample":
            finished = sample.finished or self.always_ends
            tokens, is_cut = self.chat.for_scoring(self._conversation(sample), self.limit, finished)
            ids, images = tokens.ids.tolist(), tokens.images
            segments = [0] * len(ids)
        else:
            first, second = (sample.prompt.text, sample.output) if self.input == "pair" else (sample.output, None)
            encoding = self.chat.literal(first, second, framed=True)
            ids, segments = encoding.ids or self.chat.document(""), encoding.type_ids or [0]
            if is_cut := len(ids) > self.limit:
                kept = _kept_positions(encoding.sequence_ids, self.limit, is_pair=second is not None)
                ids, segments = [ids[at] for at in kept], [segments[at] for at in kept]
        if is_cut and not self._has_cut:
            self._has_cut = True
            log.warning("A sample was cut to the %d tokens that its reward model reads.", self.limit)
        return Rendered(np.array(ids), np.array(segments), images)

    def check(self, sample: Sample) -> None:
        record = self._conversation(sample)
        self.chat.template.render(record.messages, {"tools": record.tools or None})

    def _conversation(self, sample: Sample) -> Record:
        """Drops the record's template options, which are meant for the policy's template."""
        messages = sample.messages if sample.images and self.sees_images else list(map(without_images, sample.messages))
        record = replace(sample.prompt.record, messages=messages, replies=[], options={})
        uses_tools = any(message["role"] == "tool" or "tool_calls" in message for message in record.messages)
        return _with_tools_as_text(record) if uses_tools and not self._renders_tools else record

    @cached_property
    def sees_images(self) -> bool:
        """A reward model on a multimodal base may have been made for text, with no processor or a template for that."""
        with suppress(InputError):
            processor = self.chat.processor if self.uses_template else None
            return bool(processor and self.chat.template.shows_images(processor.placeholder))
        return False

    @cached_property
    def _renders_tools(self) -> bool:
        call = ToolCall(type="function", id="call00000", function={"name": "add", "arguments": {"a": 1}})
        messages = [
            Message(role="user", content="Question"),
            Message(role="assistant", content="", tool_calls=[call]),
            Message(role="tool", name="add", tool_call_id=call["id"], content="Result"),
            as_reply("Answer"),
        ]
        with suppress(LeftOut):
            if self.chat.templated:
                Rendering(self.chat.template, Record(messages), "closed", any_of([])).check_complete()
                return True
        log.warning(
            "The format of the reward model %s has no tools, so it reads each call and result as a line of text.",
            self.chat.tokenizer.name_or_path,
        )
        return False


def _kept_positions(parts: Sequence[int | None], limit: int, is_pair: bool) -> list[int]:
    """Returns the positions that survive truncation. `parts` gives each token's text, or None for special tokens."""
    order = (None, 0, 1) if is_pair else (None, -1, 0)
    frame, prompt, response = ([at for at, own in enumerate(parts) if own == part] for part in order)
    room = max(0, limit - len(frame))
    prompt = prompt[len(prompt) - min(len(prompt), max(room - len(response), room // 2)) :]
    return sorted([*frame, *prompt, *response[: room - len(prompt)]])


def _with_tools_as_text(record: Record) -> Record:
    """Tool results become user turns, since many templates require user and assistant to alternate."""
    messages: list[Message] = []
    for role, run in groupby(record.messages, lambda message: message["role"]):
        own = list(run)
        if images := images_of(own):
            own = [message | {"content": with_only_real_marks(message)} for message in own]
        lines = [as_line(message) if role in ("tool", "assistant") else message["content"] for message in own]
        joined = Message(role="user" if role == "tool" else role, content="\n".join(lines))
        messages.append(joined | Message(images=images) if images else joined)
    return replace(record, messages=messages, tools=[])


class ClassifierScorer:
    """Built from the model's config, so that errors show before any weights load. Call `load` before use."""

    def __init__(self, spec: ModelReward) -> None:
        self.spec, self.description = spec, describe(spec.model, spec.tokenizer, spec.revision)
        config = self.description.config
        if (kinds := config.architectures) and not self.description.is_classifier:
            raise InputError(
                f"The reward model `{spec.model}` is a {kinds[0]}, which has no scoring head. Name a sequence "
                "classifier, or train one with `rlhf rm`."
            )
        check_family(self.description, scores=True)
        trained = self.description.trained
        found = trained.checkpoint.state.get(verdict.KEY) if trained else getattr(config, verdict.KEY, None)
        if doubt := verdict.doubt(f"`{spec.model}`", found):
            log.warning(doubt)
        self.label, is_open_assistants = _label_index(spec, config), hasattr(config, "pooling")
        tokenizer, processor = self.description.tokenizer, self.description.processor
        self.render = Renderer(tokenizer, spec, self.description.context, is_open_assistants, processor)

    def load(self, device: torch.device, memory: Memory) -> None:
        """Outside a run, `memory` may still say `auto`."""
        name, backend, offload = self.spec.precision, backend_for(device), memory.offload_rewards is True
        # A CPU keeps fp32 weights: it has the memory, and 16-bit activations are slow and coarse there.
        options = (
            frozen_options(name, device) if backend.prefers_half else [FP32 if name == "auto" else Precision(name)]
        )
        model, precision = load_classifier(self.description, stored_dtype(self.description, options)), options[0]
        if backend.prefers_half and precision != FP32:
            precision = self._choose_precision(model, options, device, offload)
        cast_weights(model, precision.weight_dtype)
        self.frozen = FrozenModel(as_scalar_model(model, precision), device, offload)
        self.token_budget = backend.micro_batch_tokens() if (size := memory.micro_batch_tokens) == AUTO else size

    def _choose_precision(
        self, model: PreTrainedModel, options: list[Precision], device: torch.device, offload: bool
    ) -> Precision:
        texts = [np.array(ids[: self.render.limit]) for ids in probe_texts(self.render.chat)]

        def read(wrapped: ScalarModel) -> torch.Tensor:
            scores = wrapped(texts)[:, self.label]
            return (scores - scores.mean()) / scores.std()

        if offload:  # `error_of` then moves each layer to the device only while it runs
            for tensor in (*model.get_input_embeddings().parameters(), next(model.parameters()), *model.buffers()):
                tensor.data = tensor.data.to(device)
        else:
            model.to(device)
        unit = f"standard deviations of {self.spec.model}'s score"
        return choose(options, lambda option: error_of(option, model, as_scalar_model, read), unit)

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        ids, segments, images = zip(*map(self.render, samples), strict=True)
        return self.score_tokens(ids, segments if self.render.has_segments else None, images)

    def score_tokens(
        self, ids: Sequence[Ints], segments: Sequence[Ints] | None = None, images: Sequence[Images] = ()
    ) -> list[float]:
        lengths = [len(row) for row in ids]
        alike = [list(range(len(ids)))] if self.frozen.model.packs else by_similar_length(lengths, 0.9, slack=2)
        groups = [
            [part[index] for index in group]
            for part in alike
            for group in by_token_budget([lengths[index] for index in part], self.token_budget)
        ]

        def read(group: Sequence[int]) -> torch.Tensor:
            return self.frozen.model(*(each and [each[i] for i in group] for each in (list(ids), segments, images)))

        with self.frozen.in_use():
            logits = torch.cat([part for _, part in each_batch(read, groups)])
        order = np.argsort([index for group in groups for index in group])
        return self._scores(logits.cpu()[order]).tolist()

    def _scores(self, logits: torch.Tensor) -> torch.Tensor:
        single = logits.shape[1] == 1
        if self.spec.output == "logit" or (single and self.spec.output == "auto"):
            return logits[:, self.label]
        independent = single or self.description.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(-1))[:, self.label]


def from_settings(settings: ModelReward, context: RewardContext) -> ClassifierScorer:
    return ClassifierScorer(settings)


def _label_index(spec: ModelReward, config: PreTrainedConfig) -> int:
    labels = {str(name).lower(): index for index, name in config.id2label.items()}
    names = [str(name) for name in config.id2label.values()]
    if spec.label is None:
        if len(names) > 1:
            raise InputError(
                f"The reward model `{spec.model}` has the labels {', '.join(names)}. Pick one with `label`."
            )
        return 0
    if isinstance(spec.label, int) and spec.label < len(names):
        return spec.label
    if str(spec.label).lower() not in labels:
        raise InputError(f"The reward model `{spec.model}` has no label `{spec.label}`. {suggest(spec.label, names)}")
    return labels[str(spec.label).lower()]
