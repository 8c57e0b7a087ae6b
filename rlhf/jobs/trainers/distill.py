from functools import cached_property

from rlhf.algorithms.supervised.distill import Distillation
from rlhf.errors import Problems
from rlhf.jobs.job import Job
from rlhf.jobs.preflight.defaults import Defaults
from rlhf.jobs.trainee import Trainee
from rlhf.jobs.trainers.teachers import TeacherSource
from rlhf.training import costs
from rlhf.types import Tokens


class DistillJob(Job[Tokens]):
    """Distillation on the data's own text. On the student's samples, it is an `RLJob`."""

    compares_distributions = True

    @cached_property
    def teacher(self) -> TeacherSource:
        return TeacherSource(self.config)

    def choose_lengths(self, defaults: Defaults) -> None:
        defaults.for_examples(not self.corpus.has_conversations, self.teacher.readers)

    def check_method(self, problems: Problems) -> None:
        self.chat_format_of(self.teacher.description)
        self.teacher.check(self.description, self.chat, self.has_images)
        if self.max_tokens > (self.teacher.context or self.max_tokens):
            problems.add(f"`train.max_tokens` is above the teacher's {self.teacher.context} positions. Lower it.")

    def estimate(self, setup: costs.Setup) -> costs.Estimate:
        return self.teacher.add_to(super().estimate(setup), self.config, setup)

    def build(self, trainee: Trainee) -> Distillation:
        algorithm = Distillation(self.config, trainee.trainable(), self.train, self.held_out, self.world)
        algorithm.teacher = self.teacher.load(trainee, self.world, self.stays_on_disk)
        return algorithm
