"""The model card. It may be published, so local paths are cut down to their last part."""

from pathlib import Path

from rlhf import __version__
from rlhf.config.schema import Config
from rlhf.config.yaml_files import dump_yaml
from rlhf.reporting.html import first_and_last, render
from rlhf.reporting.run_folder import RunFolder, read_lines


def model_card(config: Config, method: str, loader: str, sections: list[str]) -> str:
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification" if "Classification" in loader else "text-generation",
        "tags": ["rlhf-toolkit", method.lower().replace(" ", "-")],
    }
    if not Path(config.model_name).expanduser().exists():
        metadata["base_model"] = config.model_name
    settings = config.model_dump(include={"seed", "train", "optimizer", *sections})
    settings["train"] = {key: settings["train"][key] for key in ("batch_size", "epochs", "max_steps", "export")}
    for key in ("ptx", "critic", "reference_triton"):
        settings.get("rl", {}).pop(key, None)
    settings.get("distill", {}).pop("teacher", None)
    rewards = [reward.function or reward.model or "a Triton server" for reward in config.rewards]
    return render(
        "card.md.jinja",
        metadata=dump_yaml(metadata),
        base=_public(config.model_name),
        method=method,
        version=__version__,
        datasets=[f"`{_public(dataset.path)}`" for dataset in config.datasets] or ["data given in Python"],
        rewards=[f"`{_public(name)}`" for name in rewards if "rl" in sections],
        results=first_and_last(read_lines(RunFolder(config.output_dir).metrics)),
        loader=loader,
        location=config.hub.repo or "path/to/model",
        settings=dump_yaml(settings),
    )


def _public(name: str) -> str:
    local = Path(name.rpartition(":")[0] or name).expanduser().exists()
    return Path(name).name if local else name
