from reward_models.metrics import MetricFunction
from rlhf.algorithms.supervised.sft import SFT
from rlhf.config.schema import Dataset, Sampling
from rlhf.data.corpus import Corpus, Source
from rlhf.data.encoding import Encoder
from rlhf.data.order import Seeds
from rlhf.errors import InputError, Problems
from rlhf.jobs.job import Job
from rlhf.jobs.preflight.defaults import Defaults
from rlhf.jobs.trainee import Trainee
from rlhf.models.language_model import LanguageModel
from rlhf.rollout.local_sampler import LocalSampler
from rlhf.types import Metrics, Prompt, Tokens


class SFTJob(Job[Tokens]):
    @property
    def local_sampling(self) -> Sampling | None:
        return self.config.sampling if self.given.metric_fn else None

    def choose_lengths(self, defaults: Defaults) -> None:
        super().choose_lengths(defaults)
        if self.given.metric_fn:
            defaults.corpus = None  # its records are not the prompts
            defaults.for_sampling()

    def check_method(self, problems: Problems) -> None:
        if self.chat.tokenizer.eos_token is None:
            problems.add(
                f"The tokenizer of {self.config.model.name} has no EOS token to end a reply with. Name a language "
                "model."
            )
        if self.given.metric_fn:
            if not self.given.eval_data:
                raise InputError("`metric_fn` needs `eval_prompts` to sample from.")
            corpus = Corpus([Source(Dataset(path="the given evaluation data", use="eval"), self.given.eval_data)], "rl")
            self.metric_fn = MetricFunction(self.given.metric_fn, self.chat.tokenizer, corpus.columns, append_eos=False)
            _, prompts = corpus.split(Encoder[Prompt](self.chat, "rl", self.config.sampling.max_prompt_tokens))
            self.eval_prompts = prompts.first(len(prompts))

    def build(self, trainee: Trainee) -> SFT:
        algorithm = SFT(self.config, trainee.trainable(), self.train, self.held_out, self.world)
        algorithm.more_metrics = self._sampled_metrics if self.given.metric_fn else None
        return algorithm

    def _sampled_metrics(self, model: LanguageModel) -> Metrics:
        config, prompts = self.config, self.eval_prompts
        sampler = LocalSampler(self.chat, self.description.end_ids, config.eval_sampling, config.memory.decode_rows)
        generators = [Seeds(config.seed).generator("eval", index) for index in range(len(prompts))]
        sampler.load_weights(model, 0)
        responses = sampler.respond(prompts, generators, lambda: None)
        return self.metric_fn([r.as_sample(p) for p, r in zip(prompts, responses, strict=True)])
