"""The subcommands. Each does its own imports, so that the light ones start quickly."""

import json
import logging
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from rlhf.config import Config, load_config
from rlhf.config.catalog import PRESET_FILE, PRESETS, Catalog
from rlhf.config.show import annotated
from rlhf.config.unused import warn_of_unused_keys
from rlhf.config.yaml_files import parse_yaml
from rlhf.errors import InputError, printable
from rlhf.files import read_start, write_text
from rlhf.redaction import redact
from rlhf.reporting.ledger import has_marker
from rlhf.reporting.run_folder import RunFolder

if TYPE_CHECKING:
    from rlhf.jobs.job import Job

log = logging.getLogger("rlhf")

LoadConfig = Callable[[], Config]

SCRIPT = 'from rlhf.__main__ import main\n\nmain("{}")\n'


def train(options: Namespace, load: LoadConfig) -> None:
    job = _checked_job(options, load())
    from rlhf.jobs.run import run

    run(job)


def check(options: Namespace, load: LoadConfig) -> None:
    job = _checked_job(options, load())
    from rlhf.jobs import run

    if options.weights:
        run.load(job)
    log.info("All checks passed.")


def _checked_job(options: Namespace, config: Config) -> "Job":
    from rlhf.jobs.preflight.distillation import resolve_distillation
    from rlhf.jobs.preflight.early_checks import Given, check_early

    given = Given()
    trainer, config = resolve_distillation(options.trainer, given.paths.absolute(config), given)
    warn_of_unused_keys(config, options.merged, trainer)
    data = check_early(trainer, config, given)
    from rlhf.jobs.run import checked_job

    return checked_job(trainer, config, given, data)


def sweep(options: Namespace, load: LoadConfig) -> None:
    load()
    from rlhf.sweep import Sweep

    Sweep(options.trainer, options.configs, options.overrides, options.config_dir, options.space).run(options.trials)


def selftest(options: Namespace) -> None:
    from rlhf.selftest.report import print_selftest

    print_selftest(options.json, options.speed, options.names)


def init(options: Namespace) -> None:
    files = {Path(f"trainer_{name}.py"): SCRIPT.format(name) for name in ("rl", "sft", "rm")}
    launchers = [
        path for path in sorted(PRESETS.iterdir()) if path.suffix in (".yaml", ".json") and path != PRESET_FILE
    ]
    files |= {Path("configs", path.name): path.read_text(encoding="utf-8") for path in launchers}
    for name, text in files.items():
        path = options.folder / name
        try:
            if os.path.lexists(path):
                log.info("Kept %s, which is already there.", path)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, text)
        except OSError as error:
            raise InputError(f"{path} cannot be written ({error.strerror}). Choose another folder.") from None
        log.info("Wrote %s", path)


def configs(options: Namespace, load: LoadConfig) -> None:
    if options.action == "list":
        for name, layer in Catalog(options.config_dir).all().items():
            print(printable(f"{name:24}{'preset' if layer.origin.startswith(str(PRESET_FILE)) else layer.origin}"))
        return
    options.configs = options.names + options.configs
    config = load()
    print(annotated(config, options.merged), end="")


def data(options: Namespace) -> None:
    if not all("=" in pair for pair in options.columns):
        raise InputError("--columns takes pairs such as prompt=question.")
    keys = ("path", "lang", "split", "subset", "encoding", "revision", "data_dir", "system")
    values = {key: value for key in keys if (value := getattr(options, key))}
    pairs = (pair.split("=", 1) for pair in options.columns)
    values["columns"] = {ours: None if theirs in ("", "null") else theirs for ours, theirs in pairs}
    (spec,) = load_config([{"datasets": [values]}]).datasets
    if options.json:
        from rlhf.data.parsing.records import Tally, read_records

        tally = Tally(spec.path)
        for _ in read_records(spec, options.purpose, tally):
            pass
        tally.warn()
        print(json.dumps({"layout": tally.layout, "records": tally.records, "dropped": tally.dropped}))
        return
    from rlhf.jobs.commands.inspect_data import show_data

    key = "sampling.max_prompt_tokens" if options.purpose == "rl" else "train.max_tokens"
    limit = {key: options.max_tokens} if options.max_tokens else {}
    show_data(load_config([{"datasets": [values]}], limit), options.purpose, options.model)


def report(options: Namespace) -> None:
    folders = [RunFolder(path) for path in options.runs]
    for folder in folders:
        if not folder.metrics.is_file():
            raise InputError(f"{folder.path} has no metrics.jsonl. Give a run's `output_dir`.")
        folder.check_logs()
    from rlhf.reporting.html import write_report

    output = _writable(
        options.output or (folders[0].report if len(folders) == 1 else Path("report.html")), "report.html"
    )
    write_report(folders, output)
    log.info("Wrote %s", output)


def compare(options: Namespace, load: LoadConfig) -> None:
    config = _config_for(options.second, options, load, options.first)
    if options.samples < 2:
        raise InputError("--samples must be at least 2.")
    judges = []
    if judge := options.judge:
        kind = "judge" if "://" in judge else "function" if ":" in judge else "model"
        source = parse_yaml(judge, "--judge") if judge.startswith("{") else {kind: judge}
        judges = load_config([], {"rewards": [source]}).rewards
    output = options.output and _writable(options.output, "comparison.json")
    from rlhf.jobs.commands.compare import compare_models, print_comparison

    comparison = compare_models(options.first, options.second, config, judges, options.samples)
    print_comparison(comparison)
    if output:
        write_text(output, json.dumps(redact(comparison), indent=1))


def evaluate(options: Namespace, load: LoadConfig) -> None:
    with _stdout_to_stderr() if options.json else nullcontext():
        config = _config_for(options.model, options, load)
        if options.greedy:
            config = config.model_copy(update={"evaluation": config.evaluation.model_copy(update={"greedy": True})})
        if config.eval_sampling.top_k == 1 and (options.samples or 1) > 1:
            raise InputError(
                "Greedy responses to a prompt are all the same. Leave out --samples, or sample: no --greedy, "
                "`evaluation.greedy` false, and a `top_k` other than 1."
            )
        from rlhf.jobs.commands.evaluate import PassRule, evaluate_model, print_evaluation

        rule = PassRule(options.pass_reward, options.pass_at)
        result = evaluate_model(options.model, config, options.samples or (1 if rule != PassRule() else None), rule)
    if options.json:
        print(json.dumps(redact(result)))
    else:
        print_evaluation(result)


def generate(options: Namespace, load: LoadConfig) -> None:
    config, output = _config_for(options.model, options, load), options.output.expanduser().absolute()
    if (options.keep_best or 1) > options.samples:
        raise InputError(f"--keep-best {options.keep_best} needs at least as many --samples, not {options.samples}.")
    if options.pairs is not None and (options.samples % 2 or options.keep_best or options.min_reward is not None):
        raise InputError("--pairs needs an even number of --samples, and neither --keep-best nor --min-reward.")
    if options.pairs is not None and config.has_turns:
        raise InputError("--pairs compares single replies. Remove `tools`, `environment` and `agent`.")
    if output.suffix != ".jsonl" or not os.access(output.parent, os.W_OK) or not output.parent.is_dir():
        raise InputError(f"--output {output}: give a .jsonl file in a folder that exists and can be written.")
    from rlhf.jobs.outputs.resumable_output import journal_of

    if os.path.lexists(output) and not journal_of(output).is_file():
        raise InputError(f"{output} is there already. Move it, or give another --output.")
    from rlhf.jobs.commands.generate import Selection, generate_samples

    selection = Selection(options.keep_best, options.min_reward, options.pairs)
    generate_samples(options.model, config, output, options.samples, selection, options.prompts)


def export(options: Namespace) -> None:
    from rlhf.jobs.outputs.output_folder import check_is_free

    check_is_free(output := options.output.expanduser().absolute())
    from rlhf.jobs.commands.export import export_checkpoint, find_checkpoint

    checkpoint = find_checkpoint(options.source)
    export_checkpoint(checkpoint, output, options.base)
    log.info("Exported %s to %s", checkpoint.path, output)


def chat(options: Namespace, load: LoadConfig) -> None:
    options.configs = [{"sampling": {"top_p": 0.9}}, *options.configs]
    config = load()
    _check_pins(options, config, options.model)
    from rlhf.jobs.commands.chat import converse

    converse(options.model, config)


def push(options: Namespace) -> None:
    from rlhf.jobs.commands.push import push_result

    push_result(options.folder.expanduser(), options.repo, options.public)


def _config_for(model: str, options: Namespace, load: LoadConfig, other_model: str | None = None) -> Config:
    """Loads the config. Without --configs, it is the config of the run that trained the model."""
    if is_stored := not options.configs:
        from rlhf.jobs.preflight.own_runs import trusted_config

        options.configs = [stored] if (stored := trusted_config(model)) else []
    config = load()
    # If the run truncated nothing, its prompt limit was derived from the old response limit, so derive it again.
    has_new_limit = any(key.endswith("max_new_tokens") for key in options.overrides)
    if is_stored and has_new_limit and config.train.truncation_side == "none":
        options.configs.append({"sampling": {"max_prompt_tokens": "auto"}})
        config = load()
    _check_pins(options, config, model, other_model)
    return config


def _check_pins(options: Namespace, config: Config, *models: str | None) -> None:
    for key in ("model.revision", "model.tokenizer", "model.chat_template"):
        if key in options.overrides and config.model.name not in (None, *models):
            raise InputError(
                f"--{key} applies only to the config's `model.name`, {config.model.name}. To apply it to {models[0]}, "
                f"give `--model.name {models[0]}` too."
            )


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirects the file descriptor too, which catches what a subprocess or a library's C code prints."""
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(real, 1)
        os.close(real)


def _writable(path: Path, kind: str) -> Path:
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise InputError(f"--output {path}: give a file in a folder that exists.")
    if kind == "comparison.json":  # it has no marker, and need not be in a run folder
        is_ours = bool(re.match(r'\{\n "models": \[\n.*\n.*\n \],\n "prompts": ', read_start(path.resolve())))
    else:
        is_ours = has_marker(path.resolve(), kind)
    if path.is_file() and path.stat().st_size and not is_ours:
        raise InputError(f"{path} is there already, and this command did not write it. Move it, or give --output.")
    return path.absolute()
