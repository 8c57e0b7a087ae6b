"""Every config key, with its type, range and default. docs/config.md and docs/keys.md explain them."""

import re
import shlex
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rlhf.config.fields import (
    ADDRESS,
    AUTO,
    AutoCount,
    AutoLength,
    AutoRate,
    AutoSide,
    AutoSwitch,
    BelowOne,
    Count,
    Encoding,
    Json,
    Names,
    Natural,
    NonNegative,
    Positive,
    PositiveShare,
    Section,
    Share,
    Switch,
    Text,
    Texts,
    Variable,
    read_switch,
)
from rlhf.config.lora import Lora
from rlhf.config.objectives import OBJECTIVES, POLICY_LOSS, Objective, defaults_of
from rlhf.config.rewards import Rewards, RewardSettings
from rlhf.errors import suggest

Precision = Literal["auto", "fp32", "bf16", "fp16", "int16"]

GIVEN = "given_in_python:"  # the name prefix of a model or tokenizer that was passed to `rlhf.train`
VERIFIERS = "verifiers:"  # the prefix of an environment of that library, as an agent or as data
EPISODE_KEYS = ("tools", "environment", "environment_args", "agent")  # of a run, or of one data set

_AGENT_STANDS_ALONE = "an `agent` brings its own tools, so remove `tools` and `environment`"


class Model(Section):
    name: Text | None = None
    revision: Text | None = None
    tokenizer: Text | None = None
    precision: Precision = "auto"
    weights: Literal["auto", "fp32", "half"] = "auto"
    chat_format: Literal["auto", "template", "open_assistant", "plain", "raw"] = "auto"
    chat_template: Text | None = None
    template_options: dict[str, Json] = {}
    image_options: dict[str, Json] = {}
    added_tokens: Texts = []
    trainable_layers: Natural | None = None
    frozen_layers: Natural | None = None
    train_vision: Switch = False
    lora: Lora | None = None
    quantize: Literal["4bit"] | None = None
    random_init: Switch = False

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if re.search(r"\{[{%]", self.chat_template or ""):
            raise ValueError("`chat_template` names a file or a model; save the template in a .jinja file")
        if self.chat_template and self.chat_format not in ("auto", "template"):
            raise ValueError(f"`chat_format: {self.chat_format}` would not use `chat_template`; remove one")
        if self.train_vision and self.lora and self.lora.export == "adapter":
            raise ValueError("an adapter cannot hold the tower that `train_vision` trains; use `lora.export: merged`")
        if self.quantize and not self.lora:
            raise ValueError("4-bit weights cannot be trained, so `quantize` needs `lora`; add --model.lora.r 8")
        return self

    def top_layers(self, depth: int) -> int | None:
        """How many of a model's `depth` layers train; None if nothing is frozen."""
        if self.trainable_layers is None and not self.frozen_layers:
            return None
        trainable = depth if self.trainable_layers is None else self.trainable_layers
        return max(0, min(depth - (self.frozen_layers or 0), trainable))


class AgentCommand(Section):
    command: Annotated[
        list[Text],
        Field(min_length=1),
        BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value),
    ]


class Dataset(Section):
    path: Text
    name: Text | None = None
    weight: Positive | None = None
    rewards: Names | None = None
    tools: Texts | None = None
    environment: Text | None = None
    environment_args: dict[str, Json] | None = None
    agent: Text | AgentCommand | None = None
    subset: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    data_dir: Text | None = None
    system: Text | None = None
    use: Literal["both", "train", "eval"] = "both"
    val_split: BelowOne = 0.05
    max_val: Count | None = None
    split_seed: Natural = 0
    fraction: PositiveShare | None = None
    size: Count | None = None
    columns: dict[str, Text | None] = {}
    lang: Names = ["en"]
    top_k: Count | None = None
    keep_repeats: Switch = False
    encoding: Encoding | None = None
    args: dict[str, Json] = {}

    @property
    def has_own_episodes(self) -> bool:
        """If so, the run's tools, environment and agent do not apply to it."""
        return any(getattr(self, key) is not None for key in EPISODE_KEYS)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.fraction and self.size:
            raise ValueError("give `fraction` or `size`, not both")
        if self.weight and self.use == "eval":
            raise ValueError("`weight` is a share of the training draws, and `use: eval` has none; remove one")
        if self.environment_args is not None and not self.environment:
            raise ValueError("`environment_args` needs the data set's own `environment`; name it here too")
        if self.agent and (self.tools or self.environment):
            raise ValueError(_AGENT_STANDS_ALONE)
        return self


Datasets = list[Annotated[Dataset, BeforeValidator(lambda item: {"path": item} if isinstance(item, str) else item)]]


class Sampling(Section):
    max_prompt_tokens: AutoCount = AUTO
    max_new_tokens: AutoCount = AUTO
    min_new_tokens: Natural = 0
    temperature: Positive = 1.0
    top_p: PositiveShare = 1.0
    top_k: Natural = 0
    stop: Texts = []
    sampler: Text | None = None
    max_turns: Count = 8
    max_episode_tokens: Count | None = None
    max_observation_tokens: Count = 1024
    tool_timeout: Positive = 60
    tool_concurrency: Count = 64
    max_environments: Count = 4096
    agent_timeout: Positive = 600
    server: Texts = []
    server_weights: Literal["auto", "folder", "lora", "nccl"] = "auto"
    server_api_key_env: Variable | None = None
    server_folder: Text | None = None
    server_timeout: Positive = 600

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.server and self.sampler:
            raise ValueError("give `server` or `sampler`, not both")
        if not all(re.fullmatch(ADDRESS, address) for address in self.server):
            raise ValueError("`server` should be an address like http://gpu-host:8000, with no password or query")
        if self.max_new_tokens != AUTO and self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens ({self.min_new_tokens}) is above max_new_tokens ({self.max_new_tokens})")
        episode, prompt = self.max_episode_tokens, self.max_prompt_tokens
        if episode and prompt != AUTO and episode <= prompt:
            raise ValueError(
                f"max_episode_tokens ({episode}) counts the prompt too, so it must be above "
                f"max_prompt_tokens ({prompt})"
            )
        return self


class EvalSampling(Section):
    """An unset key takes its value from `sampling`."""

    greedy: Switch = False
    max_new_tokens: Count | None = None
    min_new_tokens: Natural | None = None
    temperature: Positive | None = None
    top_p: PositiveShare | None = None
    top_k: Natural | None = None
    stop: Texts | None = None


class Ptx(Section):
    datasets: Datasets = []
    coef: Positive = 1.0
    batch_size: Count | None = None


class RL(Section):
    algorithm: Literal[tuple(OBJECTIVES)] = "ppo"  # type: ignore[valid-type]
    advantage: Text | None = None
    loss: Text | None = None
    group_size: Annotated[int, Field(ge=2)] = 4
    iterations: Count = 100
    rollouts: Count = 64
    epochs: Count = 4
    kl_coef: NonNegative = 0.05
    kl_target: Positive | None = None
    kl_horizon: Count = 10_000
    kl_in: Literal["reward", "loss"] = "reward"
    watch_kl: Switch = False
    gamma: Share = 1.0
    lam: Share | Literal["auto"] = "auto"
    clip_range: Positive = 0.2
    clip_range_high: Positive | None = None
    surrogate: Literal["clipped", "cispo"] = "clipped"
    ratio: Literal["token", "sequence"] = "token"
    average: Literal["token", "sequence", "constant"] = "token"
    entropy_coef: NonNegative = 0.0
    mask_truncated: Switch = False
    resample: Natural = 0
    curriculum: Switch = False
    staleness: Natural = 0
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    replay_routing: Switch = True
    logged_rollouts: Natural = 16
    value_clip_range: Positive | None = None
    value_coef: NonNegative = 1.0
    whiten_advantages: Switch = True
    scale_reward: Literal["auto", "none", "running", "fixed"] = "auto"
    reward_std: Positive | None = None
    clip_reward: Positive | None = None
    no_eos_penalty: NonNegative = 0.0
    critic: Text | None = None
    reference_triton: Text | None = None
    ptx: Ptx = Ptx()

    @property
    def objective(self) -> Objective:
        return OBJECTIVES[self.algorithm]

    @property
    def responses_per_prompt(self) -> int:
        return self.group_size if self.objective.uses_groups else 1

    @property
    def loss_is_per_token(self) -> bool:
        """Whether a token's loss depends on that token alone, which saves a pass of the output head."""
        return self.ratio == "token" and not self.loss and self.objective.loss == POLICY_LOSS

    @model_validator(mode="before")
    @classmethod
    def _with_algorithm_defaults(cls, values: object) -> object:
        return defaults_of(values.get("algorithm")) | values if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.rollouts % self.responses_per_prompt:
            raise ValueError(f"rollouts ({self.rollouts}) must be a multiple of group_size ({self.group_size})")
        if self.critic and not self.objective.uses_critic:
            raise ValueError(f"{self.algorithm} has no critic; remove `critic`")
        if self.resample and not self.objective.uses_groups:
            raise ValueError(f"{self.algorithm} has no groups to resample; remove `resample`")
        if self.kl_target and not self.kl_coef:
            raise ValueError("kl_target cannot steer a kl_coef of 0; start kl_coef above 0")
        if self.kl_target and self.kl_horizon < self.rollouts:
            raise ValueError(f"kl_horizon ({self.kl_horizon}) must be at least rollouts ({self.rollouts})")
        return self


class RewardModel(Section):
    score_l2: NonNegative = 0.0
    max_replies: Annotated[int, Field(ge=2)] | None = None


class Sft(Section):
    label_smoothing: BelowOne = 0.0


class Dpo(Section):
    loss: Literal["sigmoid", "ipo", "simpo", "orpo", "kto"] = "sigmoid"
    beta: Positive = 0.1
    simpo_gamma: NonNegative = 0.5

    @property
    def needs_reference(self) -> bool:
        return self.loss not in ("simpo", "orpo")

    @model_validator(mode="before")
    @classmethod
    def _with_loss_defaults(cls, values: object) -> object:
        """SimPO's beta scales a mean over the tokens, where DPO's scales their sum."""
        return {"beta": 2.0} | values if isinstance(values, dict) and values.get("loss") == "simpo" else values


class Distill(Section):
    teacher: Text | None = None
    on_policy: AutoSwitch = AUTO
    coef: Positive = 1.0
    api_key_env: Variable | None = None
    alpha_lm: NonNegative = 0.5
    alpha_kld: NonNegative = 0.5
    alpha_mse: NonNegative = 0.0
    temperature: Positive = 1.0

    @property
    def is_served(self) -> bool:
        return "://" in (self.teacher or "")

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.is_served and not re.fullmatch(ADDRESS, self.teacher or ""):
            raise ValueError("`teacher` should be an address like http://gpu-host:8000, with no password or query")
        if not (self.alpha_lm or self.alpha_kld or self.alpha_mse):
            raise ValueError("at least one of alpha_lm, alpha_kld and alpha_mse must be above 0")
        return self


class Train(Section):
    batch_size: Count = 16
    epochs: Positive = 1
    max_steps: Count | None = None
    max_tokens: AutoLength = AUTO
    truncation_side: AutoSide = AUTO
    eval_every: Natural = 10
    eval_size: Count | None = None
    checkpoint_every: Natural = 10
    keep_checkpoints: Count = 2
    keep_best: Switch = True
    best_by: Text | None = None
    patience: Count | None = None
    export: Literal["auto", "last", "best"] = "auto"
    resume: Annotated[bool | Text, BeforeValidator(read_switch)] = False
    deterministic: Switch = False
    deepspeed: Text | None = None
    engine: Text | None = None
    timeout: Positive = 3600

    @model_validator(mode="after")
    def _best_is_kept(self) -> Self:
        if self.export == "best" and not self.keep_best:
            raise ValueError("`export: best` needs `keep_best: true`")
        if self.patience and not self.eval_every:
            raise ValueError("`patience` counts evaluations, so it needs `eval_every` above 0")
        return self


class Optimizer(Section):
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: AutoRate = AUTO
    head_lr: AutoRate | None = AUTO
    betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] = [0.9, 0.95]
    eps: Positive = 1e-8
    momentum: BelowOne = 0.0
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive | None = 1.0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Natural = 0
    schedule_steps: Count | None = None
    final_lr_ratio: NonNegative = 0.0


class Memory(Section):
    decode_rows: AutoCount = AUTO
    micro_batch_tokens: AutoCount = AUTO
    gradient_checkpointing: AutoSwitch = AUTO
    offload_reference: AutoSwitch = AUTO
    offload_rewards: AutoSwitch = AUTO


# The fast paths of every device, so that one config suits them all.
FAST_PATHS = (
    *("flash_attention", "fp32_sums", "fused_layers", "merged_weights", "paged_cache", "paged_attention", "draws"),
    *("cuda_graphs", "softmax", "divergences", "nucleus", "grouped_matmuls", "linear_attention"),
    *("matmuls", "attention", "kv_cache", "repeated_tokens", "rotary", "gelu", "adamw"),
)


class Pipeline(Section):
    stages: Count = 1
    micro_batches: Count = 4
    schedule: Literal["1f1b", "zero_bubble", "2bw"] = "1f1b"

    @model_validator(mode="after")
    def _has_enough_micro_batches(self) -> Self:
        if self.micro_batches < self.stages:
            raise ValueError(f"micro_batches ({self.micro_batches}) must be at least stages ({self.stages})")
        if self.schedule == "2bw" and self.micro_batches < (least := 2 * (self.stages - 1)):
            raise ValueError(
                f"2bw needs at least {least} micro_batches, or a batch's weights would be replaced too early"
            )
        return self


class Parallel(Section):
    fsdp: Switch = False
    tensor: Count = 1


class Guards(Section):
    max_skipped_steps: Count = 8
    max_kl: Literal["auto"] | Positive | None = "auto"
    max_rollbacks: Natural = 2


class Tracking(Section):
    wandb: Switch = False
    tensorboard: Switch = False
    project: Text = "rlhf"
    entity: Text | None = None
    name: Text | None = None
    group: Text | None = None
    tags: Names = []


class Hub(Section):
    repo: Annotated[str, Field(pattern=r"^([\w.-]+/)?[\w.-]+$")] | None = None
    private: Switch = True


class Config(Section):
    output_dir: Text = "runs/default"
    overwrite: Switch = False
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    model: Model = Model()
    datasets: Datasets = []
    rewards: Rewards = []
    tools: Texts = []
    environment: Text | None = None
    environment_args: dict[str, Json] = {}
    agent: Text | AgentCommand | None = None
    sampling: Sampling = Sampling()
    evaluation: EvalSampling = EvalSampling()
    rl: RL = RL()
    rm: RewardModel = RewardModel()
    sft: Sft = Sft()
    dpo: Dpo = Dpo()
    distill: Distill = Distill()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    memory: Memory = Memory()
    fast_paths_off: Names = []
    parallel: Parallel = Parallel()
    pipeline: Pipeline = Pipeline()
    guards: Guards = Guards()
    tracking: Tracking = Tracking()
    hub: Hub = Hub()

    @property
    def eval_sampling(self) -> Sampling:
        own = self.evaluation.model_dump(exclude={"greedy"}, exclude_none=True)
        return self.sampling.model_copy(update=own | ({"top_k": 1} if self.evaluation.greedy else {}))

    @field_validator("fast_paths_off")
    @classmethod
    def _paths_exist(cls, names: list[str]) -> list[str]:
        for name in names:
            if name not in FAST_PATHS:
                raise ValueError(f"there is no fast path `{name}`. {suggest(name, FAST_PATHS)}")
        return names

    @model_validator(mode="before")
    @classmethod
    def _with_an_environments_tasks(cls, values: object) -> object:
        if isinstance(values, dict) and str(values.get("agent")).startswith(VERIFIERS) and not values.get("datasets"):
            return values | {"datasets": [values["agent"]]}
        return values

    @model_validator(mode="after")
    def _agent_stands_alone(self) -> Self:
        if self.agent and (self.tools or self.environment):
            raise ValueError(_AGENT_STANDS_ALONE)
        return self

    @model_validator(mode="after")
    def _evaluation_is_ordered(self) -> Self:
        least, most = self.eval_sampling.min_new_tokens, self.eval_sampling.max_new_tokens
        if most != AUTO and least > most:
            raise ValueError(f"`evaluation.min_new_tokens` ({least}) is above `evaluation.max_new_tokens` ({most})")
        return self

    @property
    def trained_rewards(self) -> list[RewardSettings]:
        return [reward for reward in self.rewards if reward.use == "train"]

    @property
    def has_turns(self) -> bool:
        return any(self.for_episodes(key) for key in ("tools", "environment", "agent"))

    def for_episodes(self, key: str) -> list[Json]:
        """The values that the run and its data sets give to one of `EPISODE_KEYS`."""
        return [value for holder in (self, *self.datasets) if (value := getattr(holder, key))]

    @property
    def own_reward(self) -> str | None:
        """The name of the reward that the run's own environment or agent may give."""
        return "agent" if self.agent else "environment" if self.environment else None

    @property
    def own_rewards(self) -> list[str]:
        """The same for the data sets' too."""
        return [key for key in ("environment", "agent") if self.for_episodes(key)]

    @property
    def uses_reference(self) -> bool:
        """An evaluation-only reward needs the reference too, since it is reported against the KL."""
        is_limited = self.guards.max_kl not in ("auto", None)
        return bool(self.rl.kl_coef or self.rl.watch_kl or is_limited or self.rewards != self.trained_rewards)

    @property
    def has_teacher(self) -> bool:
        """Whether a teacher grades the samples, if this is an RL run."""
        return self.distill.on_policy is True

    @property
    def vllm_servers(self) -> list[str]:
        teacher = self.distill.teacher if self.has_teacher and self.distill.is_served else None
        return [*self.sampling.server, *filter(None, [teacher])]

    @property
    def model_name(self) -> str:
        assert self.model.name, "preflight refuses a config with no model"
        return self.model.name
