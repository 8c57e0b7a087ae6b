"""Checks of a run against the machine that it is on: folder, disk, memory, logins and precision."""

import logging
import shutil
from collections.abc import Callable

import psutil
from transformers import PreTrainedConfig

from rlhf.config.schema import Config
from rlhf.errors import InputError, Problems, require
from rlhf.jobs.preflight.inputs import check_inputs_survive
from rlhf.models.families import family_of
from rlhf.models.io.checkpoint import Checkpoint
from rlhf.models.io.quantized import check_readable
from rlhf.models.layers.quantization import can_quantize
from rlhf.models.weights.precision import FP32, Precision, candidates
from rlhf.reporting import hub
from rlhf.reporting.run_folder import RunFolder
from rlhf.reporting.trackers import check_trackers
from rlhf.training import costs
from rlhf.training.checkpoints.resume import continues_in_place
from rlhf.training.checkpoints.store import Checkpoints
from rlhf.training.engines.choice import EngineChoice
from rlhf.training.model_size import Size
from rlhf.world import World

log = logging.getLogger(__name__)


def check_output(config: Config, problems: Problems) -> None:
    with problems.collect():
        check_trackers(config.tracking)
    if config.hub.repo:
        with problems.collect():
            hub.check_login(config.hub.repo, config.hub.private)
    with problems.collect():
        check_nothing_is_lost(config)


def check_nothing_is_lost(config: Config) -> None:
    folder, clears = RunFolder(config.output_dir), not continues_in_place(config)
    check_inputs_survive(config, folder, clears)
    folder.check_unobstructed()
    if clears and config.overwrite and folder.checkpoints.is_symlink() and Checkpoints(folder.checkpoints).paths():
        raise InputError(
            f"{folder.checkpoints} is a link to checkpoints that may be another run's. Remove them or the link."
        )


def check_quantization(config: Config, model: PreTrainedConfig, engine: EngineChoice) -> None:
    check_readable(config.model_name, model)
    needs = {
        "bitsandbytes (pip install 'rlhf-toolkit[quantize]')": can_quantize(),
        "one process, or the launcher file configs/ddp.yaml": not engine.manages_weights,
        f"a family other than GPT-2 and RWKV, where this is {model.model_type}": is_quantizable(model),
    }
    if config.model.quantize:
        require(f"model.quantize: {config.model.quantize}", needs)


def is_quantizable(model: PreTrainedConfig) -> bool:
    return family_of(model).quantizes


def allowed_precisions(
    config: Config, world: World, engine: EngineChoice, checkpoint: Checkpoint | None
) -> list[Precision]:
    settings = engine.with_launcher_precision(config.model)
    if checkpoint:
        saved = Precision(**checkpoint.state["precision"])
        lacks_kernels = saved.name == "int16" and not world.backend.has_int16()
        if lacks_kernels or (saved == FP32 and settings.precision == "int16"):
            reason = "this machine cannot do int16" if lacks_kernels else "the checkpoint was trained in fp32"
            log.warning("The matmuls continue in fp32, since %s.", reason)
            saved = FP32
            settings = settings.model_copy(update={"precision": settings.precision.replace("int16", "fp32")})
        if settings.precision not in ("auto", saved.name):
            raise InputError(
                f"Cannot resume: `model.precision` was {saved.name} and is now {settings.precision}. Restore it."
            )
        # The checkpoint holds fp32 weights, so the engine may decide whether to cast them.
        weights = "fp32" if not saved.half_weights and saved.name != "fp16" else "auto"
        settings = settings.model_copy(update={"precision": saved.name, "weights": weights})
    options = candidates(settings, world.device, engine.has_fp32_masters)
    if checkpoint and not (saved.half_attention or saved.half_weights):
        options = [option for option in options if not option.half_attention]
    return engine.supported_precisions(options, settings)


def report_memory(estimate: costs.Estimate, world: World, advice: Callable[[], str]) -> None:
    log.info(estimate.summary(world.backend.has_own_memory))
    shortfalls = [
        f"about {needed / costs.GIB:.0f} GiB of {place} memory and has {present / costs.GIB:.0f}"
        for place, (needed, present) in memory_needs(estimate, world).items()
        if needed > present
    ]
    if shortfalls:
        log.warning("The run needs %s, so it will probably be killed. %s", ", and ".join(shortfalls), advice())


def memory_needs(estimate: costs.Estimate, world: World) -> dict[str, tuple[float, float]]:
    """Returns the needed and the available bytes for each kind of memory."""
    on_gpu = world.backend.has_own_memory
    host = world.local_size * (estimate.host_total + estimate.device_peak * (not on_gpu))
    gpu = {"GPU": (estimate.device_peak, world.backend.total_memory())} if on_gpu else {}
    return gpu | {"host": (host, psutil.virtual_memory().total)}


def check_disk(config: Config, size: Size, rounds: int) -> None:
    def needed(**changes: object) -> float:
        settings = config.train.model_copy(update=changes)
        intervals = [settings.checkpoint_every, settings.eval_every * settings.keep_best]
        saves = 1 + sum((rounds - 1) // every for every in intervals if every)
        return costs.disk_bytes(config.model_copy(update={"train": settings}), size, saves)

    folder = RunFolder(config.output_dir)
    kept = Checkpoints(folder.checkpoints).paths()[:1] if continues_in_place(config) else []
    reused = sum(path.stat().st_size for path in folder.ledger.files() if path.parent not in [*kept, folder.model])
    if needed() <= (free := shutil.disk_usage(folder.nearest_existing).free + reused):
        return
    smaller = {
        "--train.keep_checkpoints 1 --train.keep_best false": needed(keep_checkpoints=1, keep_best=False),
        "--train.checkpoint_every 0 --train.keep_best false": needed(checkpoint_every=0, keep_best=False),
    }
    ways = "".join(f"With {flags} it is {b / costs.GIB:.2f} GiB. " for flags, b in smaller.items() if b < needed())
    raise InputError(
        f"The checkpoints and the model need {needed() / costs.GIB:.2f} GiB, and {folder.path} has "
        f"{free / costs.GIB:.2f} GiB free. {ways}With `model.lora`, checkpoints are small. Or free some space, or "
        "choose another --output_dir."
    )
