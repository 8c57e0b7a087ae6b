"""Runs a training job from its checks to its exported model."""

import logging
import os
import pkgutil
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial

import numpy as np
import torch

from rlhf import __version__
from rlhf.config.schema import Config
from rlhf.config.trainers import TRAINERS
from rlhf.errors import BadSettings, FileError, InputError, OutOfMemory, RunError, add_to, brief, explain_file_errors
from rlhf.intervals import beats_clearly
from rlhf.jobs.history import History
from rlhf.jobs.job import Job
from rlhf.jobs.preflight.distillation import resolve_distillation
from rlhf.jobs.preflight.early_checks import Given, RunData, data_sources
from rlhf.jobs.preflight.images import check_tower_is_frozen
from rlhf.jobs.preflight.machine import check_nothing_is_lost
from rlhf.jobs.preflight.own_runs import mark_own_run
from rlhf.jobs.preflight.path_check import CPU_TOKENS, GPU_TOKENS, NEW_TOKENS, Probe, agree_on_paths, check_paths
from rlhf.jobs.trainee import Trainee
from rlhf.models.image_check import check_plain_path
from rlhf.models.io.prompting import Prompting
from rlhf.models.io.trained import model_prefix
from rlhf.models.language_model import LanguageModel
from rlhf.models.scalar import ScalarModel
from rlhf.reporting import hub
from rlhf.reporting.card import model_card
from rlhf.reporting.console import hide_library_bars
from rlhf.reporting.reporter import Reporter
from rlhf.reporting.run_folder import RunFolder
from rlhf.resources import holding_spare_descriptors
from rlhf.training.checkpoints import resume
from rlhf.training.checkpoints.snapshots import Progress, Snapshots
from rlhf.training.checkpoints.store import Checkpoints
from rlhf.training.loop import Loop
from rlhf.training.threads import share_cores
from rlhf.types import Json
from rlhf.world import World, explain_lost_ranks

log = logging.getLogger(__name__)


def checked_job(trainer: str, config: Config, given: Given | None = None, data: RunData | None = None) -> Job:
    hide_library_bars()
    with explain_lost_ranks(), explain_file_errors():
        trainer, config = resolve_distillation(trainer, config, given := given or Given())
        job = pkgutil.resolve_name(TRAINERS[trainer].job)(trainer, config, World.join(config.train.timeout), given)
        share_cores(job.world.local_size)
        job.preflight(data)
    return job


def run(job: Job) -> RunFolder:
    config, world, folder = job.config, job.world, RunFolder(job.config.output_dir)
    try:
        with explain_lost_ranks(), explain_file_errors(), ExitStack() as stack:
            world.on_main(lambda: stack.enter_context(folder.locked()))
            stack.callback(world.backend.release_buffers)
            stack.enter_context(world.backend.without(config.fast_paths_off))
            if config.train.deterministic:
                stack.enter_context(_deterministic())
            trainee = load(job)
            loop = assemble(job, trainee)
            stack.callback((algorithm := loop.algorithm).close)
            stack.enter_context(loop.snapshots.finishing())
            with (
                job.stop.listening(),
                loop.reporter.running(algorithm.round_name, algorithm.rounds, loop.progress.round),
                holding_spare_descriptors(),
            ):
                loop.run()
            exported = loop.snapshots.load_weights_to_export(loop.progress)
            _export(job, trainee, loop, folder, exported.step)
    except torch.OutOfMemoryError as error:
        raise BadSettings(
            f"The GPU ran out of memory. {job.memory_advice(ran_out=True)} Any checkpoints are intact: continue "
            f"with --train.resume true. ({brief(error)})"
        ) from None
    except (FileError, KeyboardInterrupt, OutOfMemory) as error:
        if isinstance(error, OutOfMemory):
            add_to(error, job.memory_advice(ran_out=True))
        if "--train.resume" not in str(error):  # the loop says so itself if it could save
            add_to(error, "Earlier checkpoints are intact; continue with --train.resume true.")
        raise
    try:
        loop.reporter.print_outcome(exported.step)
    except OSError as error:  # the run itself has finished
        log.warning("The model is in %s, but its results cannot be shown (%s).", folder.model, brief(error))
    if config.hub.repo and beats_clearly(exported.first_scores, exported.eval_scores):
        raise RunError.everywhere(
            "The model was not pushed, since it scored clearly worse than the one that the run started from. "
            f"To publish it anyway: rlhf push {shlex.quote(str(folder.path))}"
        )
    if config.hub.repo and world.is_main:
        hub.push(folder.model, config.hub.repo, config.hub.private)
    return folder


@contextmanager
def _deterministic() -> Iterator[None]:
    """Makes any operation that has no deterministic kernel raise an error."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read at the first matmul
    before = torch.get_deterministic_debug_mode()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before > 0, warn_only=before == 1)


def load(job: Job) -> Trainee:
    world = job.world
    # A GPU's fast paths stay off until checked. A CPU's implement `int16`, so they stay on to measure its precision.
    with world.backend.only() if world.backend.prefers_half else nullcontext():
        world.each(job.load_reward_models)
        options = job.config, job.description, job.trainer.trains_classifier, job.precisions
        one_dtype = job.engine_choice.manages_weights or job.engine_choice.shards_weights
        lazy = job.stays_on_disk(job.description)
        trainee = world.locally(lambda: Trainee(*options, may_downcast=not one_dtype, lazy=lazy))
        trainee.settle_precision(job.probe_texts(), world, measure=not job.checkpoint)
        # This tower stays as the run found it, and a reference reads it.
        if (tower := job.description.tower) and not (job.engine_choice.shards_weights or job.config.model.train_vision):
            tower.adopt(trainee.model)
    return trainee


def _probe(job: Job, trainee: Trainee, model: LanguageModel | ScalarModel) -> Probe:
    model = trainee.first_layers(job.world.device) if trainee.lazy else model
    config, texts, on_gpu = job.config, job.probe_texts(), job.world.backend.is_gpu
    text = np.concatenate(texts) if on_gpu else max(texts, key=len)
    text = np.resize(text, max(len(text), 8))[: (job.description.context or 2**31) - NEW_TOKENS]
    tokens = min(GPU_TOKENS, max(CPU_TOKENS, job.longest_example)) if on_gpu else CPU_TOKENS
    uses = config.optimizer, job.local_sampling, job.compares_distributions
    return Probe(model, trainee.precision, text, job.chat, *uses, tokens)


def assemble(job: Job, trainee: Trainee) -> Loop:
    config, world, checkpoint = job.config, job.world, job.checkpoint
    identity = job.identity | {"model.name (its weights)": trainee.model.fingerprint}
    verdicts: dict[str, str | None] = {}

    def check(model: LanguageModel | ScalarModel) -> None:
        verdicts.update(check_paths(world.backend, _probe(job, trainee, model)))
        if job.has_images and not config.model.train_vision:
            check_tower_is_frozen(model.model)
        if job.has_images:
            check_plain_path(model, job.chat)

    trainee.before_use = check
    algorithm = world.locally(lambda: job.build(trainee))
    algorithm.evaluates_on_training_data = not job.held_out or job.corpus.evaluates_on_training_data
    paths = agree_on_paths(world, verdicts)
    if checkpoint:
        resume.check_identity(checkpoint, identity)
        if config.train.deterministic and (before := checkpoint.fast_paths(paths)) != paths:
            log.warning("The run began on other fast paths (%s), so rounding will differ.", ", ".join(before))
        if checkpoint.round > algorithm.rounds:
            raise InputError(
                f"Cannot resume: the run is at {algorithm.round_name} {checkpoint.round}, and the config ends at "
                f"{algorithm.rounds}. Raise `rl.iterations`, `train.epochs` or `train.max_steps`."
            )
    engine = job.engine_choice.start(algorithm.model, config, trainee.precision)
    log.info(
        "Engine: %s; world size %d on %s; %s.", engine.describe(), world.size, world.backend.name, trainee.precision
    )

    reporter = Reporter(config, world.is_main)
    header: dict[str, Json] = {
        "version": __version__,
        "identity": identity,
        "precision": asdict(trainee.precision),
        "fast_paths": paths,
    }
    evaluation = job.evaluation_settings(algorithm)
    header |= {"evaluation": evaluation, "data_rules": job.corpus.rules}
    checkpoints = Checkpoints(reporter.folder.checkpoints, checkpoint.path if checkpoint else None, evaluation)
    snapshots = Snapshots(
        checkpoints,
        config.train,
        algorithm,
        engine,
        reporter,
        header,
        partial(job.starting_model, trainee),
        partial(job.export_state, algorithm, engine),
    )
    in_place = checkpoint and resume.continues_in_place(config)
    if checkpoint and in_place:
        reporter.load_state_dict(checkpoint.state["reporter"])
    was_unfinished = world.on_main(reporter.folder.unfinished.exists)
    world.on_main(lambda: _prepare_folder(reporter.folder, job, reporter.run_id, clear=not in_place))
    progress = Progress()
    if checkpoint:
        progress = snapshots.restore(checkpoint, of_another_run=not in_place)
        # A run that stopped early continues when resumed, unless it has not yet exported the model that it stopped at.
        progress.stopped_early &= bool(in_place) and was_unfinished
        log.info("Resumed from %s.", checkpoint.path)
    throughput = partial(job.size.throughput, extra_passes=job.extra_passes)
    return Loop(
        config, world, algorithm, engine, snapshots, reporter, job.stop, throughput, progress, job.given.callbacks
    )


def _prepare_folder(folder: RunFolder, job: Job, run_id: str, clear: bool) -> None:
    check_nothing_is_lost(job.config)  # again, since loading takes a while
    # Prompts that the starting model trained on do not count as held out for this model either.
    earlier = History.of(job.config.model.name) if job.config.model.name else None
    inherited = (earlier and earlier.folder.read_trained_prompts()) or set()
    folder.begin(job.digest, clear)
    folder.write_config(job.stored_config, run_id)
    mark_own_run(run_id, job.stored_config)
    folder.write_trained_prompts(sorted(inherited.union(job.corpus.trained_questions())))
    for lines in (folder.metrics, folder.samples):
        folder.ledger.create(lines)


def _export(job: Job, trainee: Trainee, loop: Loop, folder: RunFolder, step: int) -> None:
    engine, stream = loop.engine, None
    last_change = job.finish(loop.algorithm, engine)
    if engine.shards_weights:
        (trainee := job.world.locally(trainee.fresh_copy)).trainable()
        stream = trainee.load_trained(lambda name: engine.weight(model_prefix(job.name) + name))

    @explain_file_errors(f"The model {folder.model} could not be written")
    def write() -> None:
        datasets = [source.spec for source in data_sources(job.name, job.config, job.given, job.corpus.rules)]
        with folder.ledger.scratch(folder.model.with_suffix(".partial")) as partial_model:
            trainee.export(partial_model, last_change, Prompting.of(job.config, job.name, job.corpus.system), stream)
            loader = job.description.loader(job.trainer.trains_classifier)
            card = model_card(job.config, job.trainer, loader, partial_model, datasets, step, job.has_images)
            (partial_model / "README.md").write_text(card, encoding="utf-8")
            folder.ledger.publish(partial_model, folder.model, checksums=True)
        folder.unfinished.unlink(missing_ok=True)

    with nullcontext() if engine.shards_weights else engine.gathered():
        job.world.on_main_while(write, stream or iter(()))
