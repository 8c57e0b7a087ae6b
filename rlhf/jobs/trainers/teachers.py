"""Checks and loads a teacher, which is a local model or a vLLM server."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from rlhf.config.schema import Config, Model
from rlhf.data.templates.chat import ChatFormat
from rlhf.errors import InputError
from rlhf.jobs.preflight.defaults import Reader
from rlhf.jobs.preflight.images import check_reads_same_images
from rlhf.jobs.trainee import Trainee
from rlhf.jobs.trainers.servers import server_key
from rlhf.models.io import loading
from rlhf.models.io.descriptions import Description, describe
from rlhf.models.io.frozen_precision import probe_texts
from rlhf.models.vision.tower import share_tower
from rlhf.rollout.calls import run_to_end
from rlhf.rollout.references import LocalReference, Reference, ShardedReference
from rlhf.rollout.served.client import Client, Fault, Rejected
from rlhf.rollout.served.teacher import ServedTeacher
from rlhf.training import costs
from rlhf.training.model_size import Size
from rlhf.types import Json
from rlhf.world import World

_CHECK_TIMEOUT = 30  # seconds
_PROBE_TOKENS = 256


class TeacherSource:
    """It loads no weights until `load`."""

    def __init__(self, config: Config) -> None:
        if not config.distill.teacher:
            raise InputError("No teacher is set. Give `--distill.teacher`, a folder or a Hub id.")
        self.config, self.name, self.is_served = config, config.distill.teacher, config.distill.is_served

    @cached_property
    def description(self) -> Description:
        return replace(describe(self.name), image_options=self.config.model.image_options)

    @property
    def context(self) -> int | None:
        if not self.is_served:
            return self.description.context
        limit = self._served_model.get("max_model_len")
        return limit and limit - 1  # a request must leave room for one new token

    @property
    def readers(self) -> list[Reader]:
        return [Reader("the teacher", self.context)] if self.context else []

    def check(self, student: Description, chat: ChatFormat, has_images: bool) -> None:
        """The teacher reads the student's ids, so it must have each of the student's tokens under the same id."""
        self.has_images = has_images
        if self.is_served:
            self._check_server(student, chat)
            return
        teacher = self.description
        loading.check_family(teacher, scores=False)
        if teacher.is_classifier or teacher.config.is_encoder_decoder != student.config.is_encoder_decoder:
            raise InputError(f"The teacher {self.name} is not the student's kind of language model. Choose another.")
        if odd := teacher.tokens_unlike(chat.tokenizer):
            evidence = f"{len(odd):,} of the student's tokens differ, such as {min(odd)!r}"
            added = {*chat.control_ids, *self.config.model.added_tokens}
            if student.has_new_tokens and added.issuperset(odd):
                fix = "Fine-tune the teacher in this chat format first, or set `model.chat_format: plain`."
                raise self._other_vocabulary(evidence, fix)
            raise self._other_vocabulary(evidence)
        if has_images:
            check_reads_same_images(teacher, student, "teacher")

    def add_to(self, estimate: costs.Estimate, config: Config, setup: costs.Setup) -> costs.Estimate:
        if not self.is_served:
            place = estimate.host if config.memory.offload_reference else estimate.resident
            place["teacher"] = costs.teacher_bytes(config, Size.of(self.description.config, Model()), setup)
        return estimate

    def load(self, trainee: Trainee, world: World, stays_on_disk: Callable[[Description], bool]) -> Reference:
        precision, offload = trainee.precision, trainee.config.memory.offload_reference
        lazy = stays_on_disk(self.description)
        model = loading.load_language_model(self.description, "auto" if lazy else precision.weight_dtype)
        model.requires_grad_(False)
        if self.has_images:
            share_tower(model, trainee.description.tower)
        wrapped = loading.as_language_model(model if lazy else trainee.store(model), precision)
        if lazy:
            return ShardedReference(wrapped, precision.weight_dtype, world, offload)
        return LocalReference(wrapped, world.device, offload)

    def connect(self, world: World, poll: Callable[[], None]) -> ServedTeacher:
        client = self._client(self.config.sampling.server_timeout)
        return ServedTeacher(client, self._served_model["id"], world.device, poll)

    def _check_server(self, student: Description, chat: ChatFormat) -> None:
        settings, model, tokenizer = self.config.sampling, self._served_model, chat.tokenizer
        if student.config.is_encoder_decoder:
            raise InputError("A server cannot teach an encoder-decoder model. Give `distill.teacher` a local model.")
        if settings.temperature != 1:
            raise InputError("A teacher's server gives log-probs at a temperature of 1. Set `sampling.temperature: 1`.")
        if self._client(_CHECK_TIMEOUT).address in (Client(address, 0).address for address in settings.server):
            raise InputError(f"{self.name} is the teacher, so the student's weights cannot go there. Use two servers.")
        spread = range(0, len(tokenizer), max(1, len(tokenizer) // _PROBE_TOKENS))
        text = " ".join([*(tokenizer.decode([index]) for index in spread), *chat.control_ids])
        request = {"model": model["id"], "prompt": text, "add_special_tokens": False}
        found = self._ask(lambda client: client.ask("/tokenize", request))
        if not isinstance(found, dict) or found.get("tokens") != tokenizer.encode(text, add_special_tokens=False):
            raise self._other_vocabulary(f"it serves {model.get('root')}, which tokenizes a test text otherwise")
        self._ask(lambda client: client.prompt_logprobs(model["id"], probe_texts(chat)[0][:8]))

    @cached_property
    def _served_model(self) -> dict[str, Json]:
        return self._ask(Client.base_model)

    def _ask(self, request: Callable[[Client], Json]) -> Json:
        client = self._client(_CHECK_TIMEOUT)
        try:
            return run_to_end(request(client))
        except Fault as fault:
            raise InputError(f"The teacher {self.name} cannot be used: {fault}. Start it with `vllm serve`.") from None
        except Rejected as error:
            raise InputError(str(error)) from None
        finally:
            run_to_end(client.close())

    def _client(self, timeout: float) -> Client:
        variable = self.config.distill.api_key_env
        key = server_key(self.config, self.name, variable, "`distill.teacher`", "distill.api_key_env")
        return Client(self.name, timeout, key)

    def _other_vocabulary(self, evidence: str, fix: str = "Choose two models with one tokenizer.") -> InputError:
        return InputError(
            f"The teacher {self.name} and the student {self.config.model.name} have different vocabularies, so their "
            f"distributions cannot be compared: {evidence}. {fix}"
        )
