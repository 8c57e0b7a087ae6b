"""The model card, which may be published."""

import json
import logging
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from huggingface_hub import hf_hub_download, metadata_load

from rlhf import __version__
from rlhf.config.schema import GIVEN, Config, Dataset
from rlhf.config.trainers import Trainer
from rlhf.config.yaml_files import dump_yaml
from rlhf.errors import brief
from rlhf.json_lines import read_lines
from rlhf.models.io.checkpoint import checkpoint_at
from rlhf.reporting.evaluations import comparable
from rlhf.reporting.html import first_and_last, render
from rlhf.reporting.run_folder import RunFolder
from rlhf.reporting.shared_settings import is_hub_id, shared_settings, short_name
from rlhf.resources import lack_of_descriptors
from rlhf.types import ON_TRAINING_DATA, Json

log = logging.getLogger(__name__)


def model_card(
    config: Config,
    trainer: Trainer,
    loader: str,
    exported: Path | None = None,
    datasets: Sequence[Dataset] | None = None,
    last_step: float = math.inf,
    has_images: bool = False,
) -> str:
    """`exported` is the saved model, which decides how it loads. `datasets` replaces the config's, if given."""
    saved, adapter = _json(exported, "config.json"), _json(exported, "adapter_config.json")
    method = config.rl.objective.title if trainer.samples else trainer.title
    is_taught = trainer.samples and config.has_teacher
    if is_taught and config.rl.algorithm != "distill":
        method += " with on-policy distillation"
    elif "dpo" in trainer.settings and config.dpo.loss != "sigmoid":
        method = {"simpo": "SimPO"}.get(config.dpo.loss, config.dpo.loss.upper())
    datasets = config.datasets if datasets is None else datasets
    pretraining = config.rl.ptx.datasets if trainer.samples else []
    trained_on = [spec.path for spec in datasets if spec.use != "eval"] + [spec.path for spec in pretraining]
    origin = config.model_name.removeprefix(GIVEN)
    logged = read_lines(RunFolder(config.output_dir).metrics)
    metrics = [row for row in logged if row["step"] <= last_step]
    base = None if config.model.random_init else origin
    is_classifier = "Classification" in loader
    if has_images and not is_classifier:
        loader = "AutoModelForImageTextToText"
    task = "text-classification" if is_classifier else "image-text-to-text" if has_images else "text-generation"
    metadata = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": task,
        "tags": ["rlhf-toolkit", method.lower().replace(" ", "-")],
        "base_model": base if base and is_hub_id(base) else None,
        "datasets": [path for path in dict.fromkeys(trained_on) if is_hub_id(path)],
        **(_license(base, config.model.revision) if base else {}),
    }
    sections = ("seed", "train", "optimizer", *trainer.settings, *(["distill"] if is_taught else []))
    settings = {key: value for key, value in shared_settings(config).items() if key in sections}
    settings["train"] = {key: settings["train"][key] for key in ("batch_size", "epochs", "max_steps", "export")}
    settings.get("rl", {}).pop("ptx", None)  # its data is listed with the rest
    rewards = [reward.public_source for reward in config.trained_rewards]
    rewards += config.for_episodes("environment")
    rewards += [agent if isinstance(agent, str) else "an agent" for agent in config.for_episodes("agent")]
    return render(
        "card.md.jinja",
        metadata=dump_yaml({key: value for key, value in metadata.items() if value}),
        base=_listed([origin]) if origin else "A model",
        given_model=config.model_name.startswith(GIVEN),
        given_tokenizer=(config.model.tokenizer or "").startswith(GIVEN),
        stopped=_moment(metrics[-1]) if metrics and metrics[-1].get("stopped") else None,
        earlier=_moment(metrics[-1]) if 0 < len(metrics) < len(logged) else None,
        reset=_moment(fresh[0]) if len(fresh := comparable(metrics)) < len(metrics) else None,
        on_training_data=any(row.get(ON_TRAINING_DATA) for row in metrics),
        stop_strings=_json(exported, "generation_config.json").get("stop_strings"),
        random_init=config.model.random_init,
        method=method,
        version=__version__,
        trained_on=_listed(trained_on) or "data given in Python",
        evaluated_on=_listed(spec.path for spec in datasets if spec.use == "eval"),
        rewards=_listed(rewards if trainer.samples else []),
        results=first_and_last(metrics, _in_table),
        loader=loader.replace("AutoModel", "AutoPeftModel").removesuffix("ForImageTextToText") if adapter else loader,
        adapter=bool(adapter),
        local_base=not is_hub_id(config.model_name),
        open_assistant="GPTNeoXRewardModel" in (saved.get("architectures") or []),
        own_classifier=is_classifier and "vision_config" in saved and not _has_classifier(saved["model_type"]),
        has_images=has_images,
        mean_pooling=saved.get("pooling") == "mean",
        score_offset=saved.get("score_offset"),
        location=config.hub.repo or "path/to/model",
        settings=(text := dump_yaml(settings)),
        fence=_fence(text, 3),
    )


def _has_classifier(family: str) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    return family in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES


def _moment(row: dict[str, Json]) -> str:
    return f"iteration {row['iteration']}" if "iteration" in row else f"step {row['step']}"


def _json(folder: Path | None, name: str) -> dict[str, Json]:
    return json.loads((folder / name).read_bytes()) if folder and (folder / name).is_file() else {}


def _license(base: str, revision: str | None) -> dict[str, object]:
    """Reads the licence from the base model's card. Our cards pass it on from one training stage to the next."""
    folder = Path(base).expanduser()
    try:
        if checkpoint := checkpoint_at(folder):
            return _license((config := checkpoint.config()).model_name, config.model.revision)
        if is_hub_id(base):
            card = Path(hf_hub_download(base, "README.md", revision=revision))
        else:
            card = (folder / "model" if (folder / "model").is_dir() else folder) / "README.md"
        stated = (metadata_load(card) if card.is_file() else None) or {}
    except Exception as error:  # from the Hub client, HTTP or YAML; none of them may fail the export
        if lack_of_descriptors(error):
            raise
        log.warning("The card names no licence, since the card of %s could not be read (%s).", base, brief(error))
        return {}
    link = str(stated.pop("license_link", ""))
    if link.startswith("https://"):
        stated["license_link"] = link
    elif link and is_hub_id(base):  # a file in the base's repository
        stated["license_link"] = f"https://huggingface.co/{base}/blob/{revision or 'main'}/{link}"
    return {key: stated[key] for key in ("license", "license_name", "license_link") if key in stated}


def _listed(names: Iterable[str]) -> str:
    """Formats each name as a code span, so that it is not rendered as Markdown or HTML."""
    spans = []
    for name in dict.fromkeys(names):
        shown = "".join(character if character.isprintable() else " " for character in short_name(name))
        fence, pad = _fence(shown, 1), " " if "`" in shown else ""
        spans.append(f"{fence}{pad}{shown}{pad}{fence}")
    return ", ".join(spans)


def _in_table(name: str) -> str:
    """A bar ends a table's cell even inside a code span."""
    return _listed([name]).replace("|", r"\|")


def _fence(text: str, shortest: int) -> str:
    """Returns more backticks than the text has in a row, so that the text cannot close the fence."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
