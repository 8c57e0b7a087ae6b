from pathlib import Path

from rlhf.config import load_config
from rlhf.config.schema import Hub
from rlhf.config.stack import stack
from rlhf.config.validation import validate
from rlhf.errors import InputError
from rlhf.models.io.checkpoint import checkpoint_at, outdated_model_notice
from rlhf.reporting import hub
from rlhf.reporting.run_folder import RunFolder


def push_result(folder: Path, repo: str | None, public: bool) -> None:
    """`folder` is a run, a checkpoint or a model."""
    checkpoint, model = checkpoint_at(folder), folder / "model" if (folder / "model").is_dir() else folder
    run = RunFolder(model.resolve().parent)
    is_run_model = model.resolve() == run.model and run.holds_a_run and run.config.is_file()
    stored = Hub()
    if source := checkpoint.config_source if checkpoint else is_run_model and run.config:
        stored = validate(stack([source], {}, None, "rl", needs_secrets=False)).hub
    if not (repo := load_config([], {"hub.repo": repo or stored.repo}).hub.repo):
        raise InputError("No repository is named. Give --repo you/name.")
    if is_run_model and (notice := outdated_model_notice(run.path)):
        raise InputError(
            f"{notice} Nothing was pushed. Finish the run, or to push its earlier model, copy {model} out."
        )
    private = not public and (stored.private or repo != stored.repo)  # the run's setting covers only its own repository
    hub.check_login(repo, private)
    if checkpoint:
        from rlhf.jobs.commands.export import push_checkpoint

        push_checkpoint(checkpoint, repo, private)
    else:
        hub.push(model, repo, private)
