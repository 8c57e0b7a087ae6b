"""Looks up the run that trained a model: its config, and the data that it trained on."""

from contextlib import suppress
from dataclasses import dataclass

from rlhf.config.schema import Config
from rlhf.config.stack import stack
from rlhf.config.trainers import TRAINERS
from rlhf.config.validation import validate
from rlhf.data.corpus import Corpus, Source
from rlhf.errors import InputError
from rlhf.models.io.checkpoint import Checkpoint, Damaged, checkpoint_at, checkpoints_in
from rlhf.reporting.run_folder import RunFolder


@dataclass
class History:
    folder: RunFolder
    checkpoint: Checkpoint | None  # the model itself if it is a checkpoint, or else the run's latest

    @classmethod
    def of(cls, model: str) -> "History | None":
        """None for a model that is neither a run, nor a run's `model` folder, nor a checkpoint."""
        path = RunFolder(model).path
        if checkpoint := checkpoint_at(path):
            return cls(RunFolder(checkpoint.run), checkpoint)
        folder = RunFolder(path.absolute().parent if path.name == "model" and path.is_dir() else path)
        if not (folder.config.is_file() and folder.metrics.is_file()):
            return None
        for place in checkpoints_in(folder.checkpoints):
            with suppress(Damaged):
                return cls(folder, Checkpoint.open(place))
        return cls(folder, None)

    @property
    def config(self) -> Config:
        source = self.checkpoint.config_source if self.checkpoint else self.folder.config
        return validate(stack([source], {}, None, "rl", needs_secrets=False))

    def trained_questions(self) -> set[int] | None:
        """Returns the hashes of the training prompts, or None if they cannot be determined."""
        if (stored := self.folder.read_trained_prompts()) is not None:
            return stored
        # A run of release 0.1, or a checkpoint that was copied out, has no stored hashes, so read its data again.
        with suppress(InputError):
            if (checkpoint := self.checkpoint) and (config := self.config).datasets:
                specs = (s.model_copy(update={"path": checkpoint.locate(s.path, config)}) for s in config.datasets)
                identity = checkpoint.state["identity"]
                corpus = Corpus(
                    list(map(Source, specs)), TRAINERS[identity["trainer"]].purpose(config), checkpoint.data_rules
                )
                if corpus.fingerprint == identity["datasets (content and split)"]:
                    return set(corpus.trained_questions())
        return None
