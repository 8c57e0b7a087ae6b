"""Uploads a result to the Hugging Face Hub."""

import logging
from pathlib import Path

from huggingface_hub import HfApi, get_token
from safetensors import safe_open

from rlhf.errors import InputError, RunError, brief

log = logging.getLogger(__name__)


def check_login() -> None:
    if not get_token():
        raise InputError("`hub.repo` is set, but there is no Hub login. Run `hf auth login`, or set HF_TOKEN.")
    try:
        account = HfApi().whoami()
    except Exception as error:
        if getattr(getattr(error, "response", None), "status_code", None) == 401:
            raise InputError("The Hub refuses your token. Run `hf auth login` with one that can write.") from None
        # The Hub may well be back by the time that the run ends.
        log.warning("The Hub login could not be checked (%s). If the push fails, the model stays here.", brief(error))
        return
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise InputError("Your Hub token can only read. Run `hf auth login` with one that can write.")


def push(model: Path, repo: str, private: bool) -> str:
    if not (files := sorted(model.glob("*.safetensors"))):
        raise InputError(f"{model} holds no model. Give a finished run's folder, or its `model` folder.")
    for path in files:
        with safe_open(path, "pt") as file:
            if broken := next((name for name in file.keys() if not file.get_tensor(name).isfinite().all()), None):  # noqa: SIM118
                raise InputError(f"{path}: `{broken}` is not finite, so the model was not pushed.")
    try:
        api = HfApi()
        url = api.create_repo(repo, private=private, exist_ok=True)
        api.upload_folder(
            repo_id=url.repo_id,
            folder_path=model,
            commit_message="Upload the trained model",
            delete_patterns=["*.safetensors", "*.safetensors.index.json"],  # or a stale shard could win on loading
        )
    except Exception as error:  # the client raises its own errors and its HTTP library's
        raise RunError(
            f"The push to {repo} failed ({brief(error)}). The model is safe in {model}. "
            f"Retry with: rlhf push {model} --repo {repo}{'' if private else ' --public'}"
        ) from None
    log.info("Pushed to %s", url)
    return str(url)
