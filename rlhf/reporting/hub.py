"""Uploads a result to the Hugging Face Hub."""

import json
import logging
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from safetensors import safe_open

from rlhf.errors import InputError, RunError, add_to, brief, excerpt
from rlhf.types import Json

log = logging.getLogger(__name__)

# The files that transformers and peft load from a repository. Stale ones would be mixed with the new model's.
_READ_ON_LOADING = re.compile(
    r"""(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?
    | ((adapter|generation|tokenizer|processor|preprocessor|video_preprocessor)_)?config\.json
    | (tokenizer|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json
    | (vocab|merges)\.txt | (tokenizer|spiece|spm|sentencepiece\.bpe|tiktoken)\.model
    | (chat_template|additional_chat_templates/[^/]+)\.jinja""",
    re.VERBOSE,
)
_CARD_AND_LICENSES = re.compile(r"README\.md|(LICEN[CS]E|NOTICE|USE_POLICY)(\.md|\.txt)?")
_LOG_IN = "Run `hf auth login` with one that can write"


def check_login(repo: str, private: bool) -> None:
    """Checks that the token may write to `repo`, and that a `private` model would stay private."""
    if not get_token():
        raise InputError("`hub.repo` is set, but there is no Hub login. Run `hf auth login`, or set HF_TOKEN.")
    try:
        _check_access(HfApi(), repo, private)
    except InputError:
        raise
    except Exception as error:
        if _status(error) == 401:
            raise InputError(f"The Hub refuses your token. {_LOG_IN}.") from None
        # The Hub may well be back by the time that the run ends.
        log.warning("The Hub login could not be checked (%s). If the push fails, the model stays here.", brief(error))


def _check_access(api: HfApi, repo: str, private: bool) -> None:
    account = api.whoami()
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "read" or _write_scopes(token) == set():
        raise InputError(f"Your Hub token can only read. {_LOG_IN}.")
    repo = repo if "/" in repo else f"{account['name']}/{repo}"
    try:
        existing = api.model_info(repo)
    except RepositoryNotFoundError:
        if (owner := repo.partition("/")[0]).lower() not in _namespaces(account, token):
            raise InputError(
                f"Your Hub token, which is {account['name']}'s, cannot create {repo}. {_LOG_IN} to `{owner}`, or name "
                "another repository."
            ) from None
        return
    try:
        api.auth_check(repo, write=True)
    except Exception as error:
        if _status(error) not in (401, 403):
            raise
        raise InputError(f"Your Hub token cannot write to {repo}. {_LOG_IN} there, or name another one.") from None
    if private and existing.private is False:
        raise InputError(_public_repo_message(repo))


def _write_scopes(token: dict[str, Json]) -> set[str] | None:
    """The users, organizations and repositories that a fine-grained token may write to. None for other tokens."""
    if "fineGrained" not in token:
        return None
    return {
        scope["entity"].get("name", "").lower()
        for scope in token["fineGrained"].get("scoped", [])
        if any(name.startswith("repo.") and name.endswith("write") for name in scope["permissions"])
    }


def _namespaces(account: dict[str, Json], token: dict[str, Json]) -> set[str]:
    """Where the token may create a repository."""
    roles = {org["name"].lower(): org.get("roleInOrg") for org in account.get("orgs", [])}
    writable = _write_scopes(token) or {account["name"].lower(), *roles}
    return {name for name in writable if roles.get(name) not in ("read", "no_access")}


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _public_repo_message(repo: str) -> str:
    return (
        f"{repo} is public, but `hub.private` is true. Make it private on the Hub or name another repository. To "
        "publish the model, set `hub.private: false`, or give `rlhf push` --public."
    )


def check_base_survives(repo: str, base: str) -> None:
    """Refuses to push an adapter to its base model's repository, since it would replace that model."""
    owner, _, name = base.lower().rpartition("/")
    if repo.lower() == base.lower() or (repo.lower() == name and not Path(base).exists() and owner == _user_name()):
        raise InputError(
            f"The adapter needs its base model, {base}, which pushing it there would remove. Name another repository, "
            "or train with `model.lora.export: merged`."
        )


def _user_name() -> str | None:
    with suppress(Exception):  # without the Hub, the push itself checks again
        return HfApi().whoami()["name"].lower()
    return None


def push(model: Path, repo: str, private: bool) -> None:
    files = _model_files(model)
    retry = f"The model is safe in {model}. Retry with: rlhf push {shlex.quote(str(model))} --repo {repo}"
    retry += "" if private else " --public"
    try:
        api = HfApi()
        url = api.create_repo(repo, private=private, exist_ok=True)  # one that exists keeps its visibility
        is_private = api.model_info(url.repo_id).private
        if private and is_private is False:
            raise InputError(
                f"{_public_repo_message(url.repo_id)} Nothing was pushed, and the model is safe in {model}."
            )
        if adapter := files.get("adapter_config.json"):
            check_base_survives(url.repo_id, json.loads(adapter.read_bytes()).get("base_model_name_or_path") or "")
        present = api.list_repo_files(url.repo_id)
        stale = [name for name in present if _READ_ON_LOADING.fullmatch(name) and name not in files]
        additions = [CommitOperationAdd(name, _without_local_paths(path)) for name, path in files.items()]
        operations: list[CommitOperation] = [*map(CommitOperationDelete, stale), *additions]
        api.create_commit(url.repo_id, operations, commit_message="Upload the trained model")
    except InputError:
        raise
    except KeyboardInterrupt as error:
        add_to(error, retry)
        raise
    except Exception as error:  # the client raises its own errors and its HTTP library's
        raise RunError(f"The push to {repo} failed ({brief(error)}). {retry}") from None
    if stale:
        log.info("Removed an earlier model's files, which stay in the repository's history: %s.", ", ".join(stale))
    if is_private and not private:
        log.warning("%s was private and stays so. Make it public in its settings on the Hub.", url.repo_id)
    log.info("Pushed to %s", url)


def _model_files(model: Path) -> dict[str, Path]:
    """The files to upload, by their names in the repository."""
    found = [*model.glob("*"), *model.glob("additional_chat_templates/*")]
    named = {path.relative_to(model).as_posix(): path for path in sorted(found) if path.is_file()}
    files = {
        name: path
        for name, path in named.items()
        if _READ_ON_LOADING.fullmatch(name) or _CARD_AND_LICENSES.fullmatch(name)
    }
    if not (weights := [path for path in files.values() if path.suffix == ".safetensors"]):
        raise InputError(f"{model} holds no model. Give a finished run's folder, or its `model` folder.")
    for path in weights:
        with safe_open(path, "pt") as file:
            if broken := next((name for name in file.keys() if not file.get_tensor(name).isfinite().all()), None):  # noqa: SIM118
                raise InputError(f"{path}: `{broken}` is not finite, so the model was not pushed.")
    if others := [
        path.name for path in found if path not in files.values() and path.name != "additional_chat_templates"
    ]:
        log.warning("These are not model files, and are not pushed: %s.", excerpt(", ".join(sorted(others)), 600))
    return files


def _without_local_paths(path: Path) -> Path | bytes:
    """A config may name the folder that its model came from, which means nothing to others and may name the user."""

    def shortened(values: dict[str, Json]) -> dict[str, Json]:
        local = [key for key, value in values.items() if key.endswith(("_path", "_file")) and os.path.isabs(str(value))]
        return values | {key: Path(values[key]).name for key in local}

    if not path.name.endswith("config.json"):
        return path
    values = json.loads(data := path.read_bytes(), object_hook=shortened)
    return path if values == json.loads(data) else json.dumps(values, indent=2).encode()
