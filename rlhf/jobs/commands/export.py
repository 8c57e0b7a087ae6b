"""`rlhf export`: the model that a run would have exported at a checkpoint."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from reward_models import verdict
from rlhf.config.schema import Dataset
from rlhf.config.trainers import TRAINERS
from rlhf.errors import InputError, ToolkitError
from rlhf.jobs.outputs.output_folder import filling
from rlhf.jobs.trainee import Trainee
from rlhf.models.io.checkpoint import Checkpoint, checkpoint_at
from rlhf.models.io.descriptions import Description, as_trained
from rlhf.models.io.trained import Trained
from rlhf.models.scalar import shift_scores
from rlhf.models.weights.precision import Precision
from rlhf.reporting import hub
from rlhf.reporting.card import model_card
from rlhf.reporting.console import hide_library_bars
from rlhf.reporting.run_folder import RunFolder
from rlhf.training.checkpoints.store import Checkpoints
from rlhf.world import World


def find_checkpoint(source: Path) -> Checkpoint:
    """Returns the checkpoint at `source`, or for a run folder, the one that its `train.export` selects."""
    if named := checkpoint_at(source):
        return named
    checkpoints = Checkpoints(RunFolder(source).checkpoints)
    if not (newest := checkpoints.newest()):
        raise InputError(f"{source} is neither a checkpoint nor a run that holds an intact one. Check the path.")
    if not (chosen := checkpoints.to_export(newest, newest.config().train.export)):
        raise InputError(f"`train.export` is best, but no checkpoint was evaluated. Name one, such as {newest.path}.")
    return chosen


def export_checkpoint(checkpoint: Checkpoint, output: Path, base: str | None = None) -> None:
    """`output` is a new or empty folder. `base` is the model that the run started from, if it has moved."""
    hide_library_bars()
    config = checkpoint.config(base)
    trained = as_trained(checkpoint, config)
    with filling(output) as folder:
        trainee = Trainee(config, trained.start, trained.scores, [Precision(**checkpoint.state["precision"])])
        trainee.settle_precision([], World(torch.device("cpu")), measure=False)
        trainee.trainable()
        trained.load_into(trainee.model)
        trainee.export(folder, partial(_finish_reward_model, trained) if trained.scores else None, trained.prompting)
        (folder / "README.md").write_text(_card(trained, folder), encoding="utf-8")


def _finish_reward_model(trained: Trained[Description], model: PreTrainedModel) -> None:
    shift_scores(model, trained.centring_shift())
    if verdict.KEY in trained.checkpoint.state:
        setattr(model.config, verdict.KEY, trained.checkpoint.state[verdict.KEY])


def push_checkpoint(checkpoint: Checkpoint, repo: str, private: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        export_checkpoint(checkpoint, Path(folder))
        try:
            hub.push(Path(folder), repo, private)
        except (ToolkitError, KeyboardInterrupt) as error:
            error.args = (str(error).replace(folder, str(checkpoint.path)),)  # the message says where to retry from
            raise


def _card(trained: Trained[Description], exported: Path) -> str:
    checkpoint, config = trained.checkpoint, trained.config

    def located(spec: Dataset) -> Dataset:
        path = checkpoint.locate(spec.path, config)
        is_file = Path(path).suffix[1:].isalpha()  # a missing file must not be mistaken for a Hub id
        return spec.model_copy(update={"path": str(Path(path).absolute()) if is_file else path})

    in_its_run = checkpoint.path.absolute().parent.name == "checkpoints"  # else there are no metrics to show
    return model_card(
        config.model_copy(update={"output_dir": str(checkpoint.run if in_its_run else checkpoint.path)}),
        TRAINERS[trained.trainer],
        trained.start.loader(trained.scores),
        exported,
        [located(spec) for spec in config.datasets],
        checkpoint.state["progress"]["step"],
        checkpoint.state.get("has_images", False),
    )
