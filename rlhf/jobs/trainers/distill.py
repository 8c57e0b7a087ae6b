from rlhf.algorithms.supervised.distill import Distillation
from rlhf.config.fields import AUTO
from rlhf.config.schema import Model
from rlhf.errors import InputError, Problems
from rlhf.jobs.job import Job
from rlhf.jobs.preflight.defaults import Defaults, Reader
from rlhf.jobs.trainee import Trainee
from rlhf.models.io import loading
from rlhf.models.io.descriptions import describe
from rlhf.rollout.references import LocalReference, ShardedReference
from rlhf.training import costs
from rlhf.training.model_size import Size
from rlhf.types import Tokens


class DistillJob(Job[Tokens]):
    compares_distributions = True

    def choose_lengths(self, defaults: Defaults) -> None:
        name = self.config.distill.teacher
        context = describe(name).context if name and self.config.train.max_tokens == AUTO else None
        defaults.for_examples(not self.corpus.has_conversations, [Reader("the teacher", context)] if context else [])

    def check_method(self, problems: Problems) -> None:
        if not (name := self.config.distill.teacher):
            raise InputError("No teacher is set. Give `--distill.teacher`, a folder or a Hub id.")
        self.teacher = describe(name)
        loading.check_family(self.teacher, scores=False)
        self.chat_format_of(self.teacher)
        if self.teacher.tokenizer.get_vocab() != self.chat.tokenizer.get_vocab():
            raise InputError(
                f"The teacher {name} and the student {self.config.model.name} have different vocabularies, so their "
                "distributions cannot be compared. Choose two models with one tokenizer."
            )
        if self.max_tokens > (self.teacher.context or self.max_tokens):
            problems.add(f"`train.max_tokens` is above the teacher's {self.teacher.context} positions. Lower it.")

    def estimate(self, setup: costs.Setup) -> costs.Estimate:
        estimate = super().estimate(setup)
        place = estimate.host if self.config.memory.offload_reference else estimate.resident
        place["teacher"] = costs.teacher_bytes(self.config, Size.of(self.teacher.config, Model()), setup)
        return estimate

    def build(self, trainee: Trainee) -> Distillation:
        algorithm = Distillation(self.config, trainee.trainable(), self.train, self.held_out, self.world)
        precision, offload = trainee.precision, self.config.memory.offload_reference
        lazy = self.stays_on_disk(self.teacher)
        teacher = loading.load_language_model(self.teacher, "auto" if lazy else precision.weight_dtype)
        teacher.requires_grad_(False)
        wrapped = loading.as_language_model(teacher if lazy else trainee.store(teacher), precision)
        algorithm.teacher = (
            ShardedReference(wrapped, precision.weight_dtype, self.world, offload)
            if lazy
            else LocalReference(wrapped, self.world.device, offload)
        )
        return algorithm
