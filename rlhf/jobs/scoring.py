"""What `compare`, `eval` and `generate` share: finished models, a config's prompts, and its rewards."""

import logging
import os
from collections import Counter
from collections.abc import Sequence

import numpy as np
import transformers

from reward_models.contract import Sample, Score
from reward_models.reward_set import RewardSet, score
from rlhf.backends import backend_for
from rlhf.config.fields import AUTO
from rlhf.config.paths import Paths
from rlhf.config.rewards import RewardSettings, with_names
from rlhf.config.schema import Config
from rlhf.data.corpus import Corpus, Source
from rlhf.data.examples import Examples
from rlhf.data.parsing.records import RULES
from rlhf.data.readers.cells import LeftOut
from rlhf.errors import InputError, Problems, RunError
from rlhf.jobs.history import History
from rlhf.jobs.inference import InferenceModel
from rlhf.jobs.preflight.defaults import report_choices, report_tallies
from rlhf.jobs.tasks import Tasks
from rlhf.reporting.console import hide_library_bars
from rlhf.types import Json, Prompt, Record
from rlhf.world import World

log = logging.getLogger(__name__)


class Scoring:
    """Loads no weights until asked. Prompts are split and rewards are set up for the last of the models."""

    def __init__(
        self, names: Sequence[str], config: Config, judges: Sequence[RewardSettings] = (), watches: bool = True
    ) -> None:
        """Unless it `watches`, the rewards with `use: eval` are left out. A judge may be one of those."""
        hide_library_bars()
        complete = config.model_copy(update={"rewards": with_names(config.rewards)})
        config = config if watches else config.model_copy(update={"rewards": complete.trained_rewards})
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError("This command runs in one process. Start it without a launcher.")
        if not config.datasets or not (config.rewards or config.own_rewards or judges):
            raise InputError(
                f"This command needs prompts and a reward, and no {'reward' if config.datasets else 'data'} is set. "
                "Pass --configs, or name the folder of a run that had a reward."
            )
        paths, typed = Paths(), config
        names, config = list(map(paths.locate, names)), paths.absolute(config)
        judges = paths.absolute(config.model_copy(update={"rewards": list(judges)})).rewards
        self.world, self.histories = World(World.join().device), [History.of(name) for name in names]
        # Read a run's own data by the same rules as the run did, so that the same prompts are held out.
        own = self.histories[-1]
        is_own = own and own.checkpoint and own.config.datasets == typed.datasets
        rules = own.checkpoint.data_rules if own and own.checkpoint and is_own else RULES
        self.corpus = Corpus([Source(spec) for spec in config.datasets], "rl", rules)
        columns, has_environment = self.corpus.columns, bool(config.for_episodes("environment"))
        tasks, problems = Tasks(complete, self.corpus), Problems()
        tasks.check_names(problems)
        problems.raise_any()
        last = InferenceModel(names[-1], config, self.corpus, [*config.rewards, *judges])
        self.config = config = last.config
        self.models = [*(InferenceModel(name, config, self.corpus) for name in names[:-1]), last]
        report_choices(last.choices)
        chat, self.interaction = self.models[-1].chat, self.models[-1].interaction
        common = chat, columns, self.world, dict[str, Json](), has_environment, [*config.rewards, *judges]
        watched = {each.name for each in complete.rewards if each.use == "eval"} & {each.name for each in judges}
        sets = {
            "reward": RewardSet(config.rewards, *common, tasks.scopes),
            "judge": RewardSet(judges, *common, {name: own for name, own in tasks.scopes.items() if name in watched}),
        }
        sets["reward"].rewards += self.interaction.rewards if self.interaction else []
        for interaction in filter(None, (model.interaction for model in self.models)):
            interaction.keep_environments(
                lambda name: any(each.reads_environments(name) for each in sets.values()),
                self.corpus.columns_by_dataset,
            )
        self.reward_sets = {name: reward_set for name, reward_set in sets.items() if reward_set.rewards}
        if not self.reward_sets:
            raise InputError("No reward is set. Give the environment a `get_reward`, or list `rewards`.")

    def close(self) -> None:
        for interaction in filter(None, (model.interaction for model in self.models)):
            interaction.close()

    def split(self) -> tuple[Examples[Prompt], Examples[Prompt]]:
        """Returns the training and the held-out prompts, split as in `rlhf rl`."""
        prompts = self.corpus.split(self.models[-1].encoder)
        report_tallies(self.corpus, self.models[-1].chat, self.config, "rl")
        return prompts

    def unseen(self) -> tuple[Examples[Prompt], bool | None]:
        """Returns the prompts that the models did not train on, and True if they are known to be held out.

        Training-only data sets are skipped. If a model's training data is unknown, this also skips the training part
        of any data set that sets its split or that the model's run may have used.
        """
        found = [history.trained_questions() for history in self.histories if history]
        if None in found:
            log.warning(
                "What the run trained on is not known, since its data has moved or changed. So only the held-out part "
                "of a data set is scored, unless it has `use: eval`."
            )
        use_all = [
            spec.use == "both"
            and not spec.max_val
            and None not in found
            and (bool(found) or "val_split" not in spec.model_fields_set)
            for spec in self.config.datasets
        ]
        trained = set[int]().union(*filter(None, found))
        prompts = self.corpus.unseen(self.models[-1].encoder, trained, use_all)
        report_tallies(self.corpus, self.models[-1].chat, self.config, "rl")
        return prompts, True if found or not any(use_all) else None

    def encode(self, model: InferenceModel, records: Sequence[Record]) -> list[Prompt]:
        try:
            return [model.encoder(record, Counter())[0] for record in records]
        except LeftOut as cause:
            raise InputError(f"{model.description.name} cannot take a held-out prompt, since {cause}.") from None

    def load_rewards(self, prompts: Examples[Prompt] | list[Prompt]) -> None:
        """Tests the rewards before loading any reward model, or the far larger language model."""
        firsts: dict[str, list[Prompt]] = {}
        for prompt in prompts:
            if len(own := firsts.setdefault(prompt.record.dataset, [])) < 2:
                own.append(prompt)
        trial = [prompt for own in firsts.values() for prompt in own]
        response, problems = self.config.sampling.max_new_tokens, Problems()
        longest = self.interaction.max_tokens if self.interaction else max(map(len, prompts)) + response
        for reward_set in self.reward_sets.values():
            reward_set.check_lengths(longest, response, problems)
        problems.raise_any()
        for reward_set in self.reward_sets.values():
            reward_set.try_out(trial, turns=self.interaction.try_out(trial) if self.interaction else ())
            reward_set.check_records(prompts)
        for reward_set in self.reward_sets.values():
            reward_set.load(self.config.memory, trial)
        transformers.set_seed(self.config.seed % 2**32)  # for rewards that draw random numbers

    @property
    def batch_size(self) -> int:
        """Enough responses to keep the sampler busy, but bounded: each keeps its hidden states until its batch ends."""
        return 4 * (backend_for().decode_rows(1) if (rows := self.config.memory.decode_rows) == AUTO else rows)

    def sample(
        self, model: InferenceModel, prompts: Sequence[Prompt], generators: Sequence[np.random.Generator]
    ) -> list[Sample]:
        samples = []
        for start in range(0, len(prompts), self.batch_size):
            batch = slice(start, start + self.batch_size)
            transcripts = model.roll_out(prompts[batch], generators[batch])
            if not all(np.isfinite(transcript.logprobs).all() for transcript in transcripts):
                raise RunError(f"{model.description.name} gave log-probs that are not finite. Try fp32 or bf16.")
            samples += [transcript.sample for transcript in transcripts]
        return samples

    def score(self, model: InferenceModel, samples: Sequence[Sample], by: str = "reward") -> list[Score]:
        return score(self.reward_sets[by].rewards, samples, model.chat, self.world)
