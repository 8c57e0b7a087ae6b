"""The `rlhf` command. Heavy libraries are imported only after the arguments and the config are validated."""

import argparse
import io
import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from model_training import commands
from model_training.allocator import tune_allocator
from model_training.exits import Exit
from rlhf import __version__
from rlhf.config import Config
from rlhf.config.overrides import parse_flags
from rlhf.config.stack import stack
from rlhf.config.trainers import TRAINERS
from rlhf.config.validation import validate
from rlhf.errors import InputError
from rlhf.reporting.console import set_up_logging

_OVERRIDES = "Any config key can follow as a flag, as in --rl.iterations 10 or --datasets.0.path prompts.jsonl."
_MODEL = "a run folder, a checkpoint, a model folder or a Hub id"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def main(arguments: Sequence[str]) -> int:
    tune_allocator()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write characters that the console cannot encode
    set_up_logging()
    ending = Exit()
    return ending.status_of(lambda: _dispatch(arguments, ending))


def _dispatch(arguments: Sequence[str], ending: Exit) -> None:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if "config_dir" in options:
        options.run(options, partial(_config, options, rest, ending))
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    else:
        options.run(options)


def _config(options: argparse.Namespace, flags: list[str], ending: Exit) -> Config:
    overrides = options.overrides = parse_flags(flags)
    if "output_dir" in overrides:
        ending.folder = Path(getattr(overrides["output_dir"], "text", ".")).absolute()
    needs_secrets = options.run not in (commands.configs, commands.chat)
    merged = options.merged = stack(options.configs, overrides, options.config_dir, options.trainer, needs_secrets)
    ending.folder = Path(str(merged.values.get("output_dir", Config().output_dir))).expanduser().absolute()
    config = validate(merged)
    ending.ranks_agree = False
    return config


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give an integer above 0, not {text!r}")
    return int(text)


def _number(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise argparse.ArgumentTypeError(f"give a number, not {text!r}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="rlhf", description="RLHF for Hugging Face models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str, run: object, configured: bool = False) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run, trainer=name if name in TRAINERS else "rl")
        if configured:
            sub.epilog = _OVERRIDES
            sub.add_argument(
                "--configs", nargs="+", action="extend", default=[], metavar="NAME_OR_FILE", help="later ones win"
            )
            sub.add_argument("--config-dir", metavar="DIR", help="your own sections (default: ./configs)")
            sub.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # launchers add it
        return sub

    for name, trainer in TRAINERS.items():
        command(name, trainer.summary, commands.train, configured=True)

    sub = command("check", "run every check, and train nothing", commands.check, configured=True)
    sub.add_argument("trainer", choices=TRAINERS)
    sub.add_argument("--weights", action="store_true", help="also load the models and measure the precision")

    sub = command("sweep", "search for the best values of some config keys", commands.sweep, configured=True)
    sub.add_argument("trainer", choices=TRAINERS)
    sub.add_argument("--space", type=Path, required=True, metavar="FILE", help="each key's range or choices, in YAML")
    sub.add_argument("--trials", type=_count, default=20, metavar="N", help="in all (default: %(default)s)")

    sub = command("selftest", "check this machine's fast paths against the reference code", commands.selftest)
    sub.add_argument("names", nargs="*", metavar="NAME", help="run only the checks whose names begin with these")
    sub.add_argument("--speed", action="store_true", help="also time decoding and updates, beside plain transformers")
    sub.add_argument("--json", action="store_true", help="print one JSON object")

    sub = command("init", "write trainer_rl.py and the launcher files", commands.init)
    sub.add_argument("folder", nargs="?", default=".", type=Path)

    sub = command("configs", "list the configs, or show what a stack resolves to", commands.configs, configured=True)
    sub.add_argument("action", nargs="?", choices=["list", "show"], default="list")
    sub.add_argument("names", nargs="*", metavar="NAME_OR_FILE")
    sub.add_argument("--for", dest="trainer", choices=TRAINERS, default="rl", help="the trainer that would read it")

    sub = command("data", "show how a data set is read", commands.data)
    sub.add_argument("path", help="a file, a folder or a Hub id")
    sub.add_argument("--for", dest="purpose", choices=["sft", "rm", "kto", "rl"], default="rl")
    sub.add_argument("--json", action="store_true", help="print only the layout and the counts")
    sub.add_argument("--model", help="take the tokenizer, template and context of this model (default: a placeholder)")
    sub.add_argument("--max-tokens", type=_count, metavar="N", help="the run's limit (default: as a run derives it)")
    sub.add_argument("--columns", nargs="+", default=[], metavar="OURS=YOURS", help="as in prompt=question")
    for option in ("--lang", "--split", "--subset", "--encoding", "--revision", "--data-dir", "--system"):
        sub.add_argument(option, help="as the data set option of that name")

    sub = command("report", "redraw a run's report, or overlay several", commands.report)
    sub.add_argument("runs", nargs="+", metavar="RUN")
    sub.add_argument("--output", "-o", type=Path, help="default: the run's report.html, or ./report.html for several")

    sub = command("compare", "compare two models on held-out prompts", commands.compare, configured=True)
    sub.add_argument("first", metavar="A", help="the baseline, such as the SFT model")
    sub.add_argument("second", metavar="B")
    sub.add_argument("--judge", help="a second opinion: a model, a URL, file.py:name, or a reward in YAML")
    sub.add_argument("--samples", type=int, default=256, help="responses from each model (default: %(default)s)")
    sub.add_argument("--output", "-o", type=Path, help="write the figures and every sample as JSON")

    sub = command("eval", "score a model on the prompts that it did not train on", commands.evaluate, configured=True)
    sub.add_argument("model", metavar="MODEL", help=_MODEL)
    sub.add_argument("--greedy", action="store_true", help="always take the likeliest token")
    sub.add_argument("--samples", type=_count, metavar="K", help="responses to each prompt; adds pass@K")
    sub.add_argument("--pass-reward", metavar="NAME", help="the reward that decides a pass (default: the only one)")
    sub.add_argument(
        "--pass-at", type=_number, metavar="X", help="the lowest score that passes (default: 1, of 0 or 1)"
    )
    sub.add_argument("--json", action="store_true", help="print one object, and all else to stderr")

    sub = command("generate", "write scored samples for the training prompts", commands.generate, configured=True)
    sub.add_argument("model", metavar="MODEL", help=_MODEL)
    sub.add_argument("--output", "-o", type=Path, required=True, metavar="FILE.jsonl", help="a new file")
    sub.add_argument("--samples", type=_count, default=1, metavar="K", help="responses to each prompt (default: 1)")
    sub.add_argument("--prompts", type=_count, metavar="N", help="a random N of the prompts (default: all)")
    sub.add_argument("--keep-best", type=_count, metavar="N", help="SFT data: each prompt's N best finished responses")
    sub.add_argument("--min-reward", type=_number, metavar="X", help="leave out responses that score less")
    sub.add_argument(
        "--pairs",
        type=_number,
        nargs="?",
        const=0.0,
        metavar="MARGIN",
        help="preference data: pairs whose rewards differ by more than MARGIN",
    )

    sub = command("export", "make a checkpoint a model that transformers loads", commands.export)
    sub.add_argument("source", metavar="RUN_OR_CHECKPOINT", type=Path)
    sub.add_argument("--output", "-o", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    sub.add_argument("--base", metavar="MODEL", help="the model that the run started from, if it has moved")

    sub = command("chat", "talk to a model", commands.chat, configured=True)
    sub.add_argument("model", metavar="DIR", help=_MODEL)

    sub = command("push", "upload a result to the Hugging Face Hub", commands.push)
    sub.add_argument("folder", metavar="DIR", type=Path, help="a run folder, a checkpoint or a model folder")
    sub.add_argument("--repo", "--hub.repo", help="as in you/name (default: the run's hub.repo)")
    sub.add_argument("--public", action="store_true", help="allow a public repository, and make a new one public")
    return parser
