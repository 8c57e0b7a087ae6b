"""report.html: curves, samples and rollouts in one file that needs no server and no network."""

import base64
import hashlib
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2

from rlhf.files import write_text
from rlhf.json_lines import read_lines
from rlhf.redaction import redact
from rlhf.reporting.evaluations import comparable, eval_label
from rlhf.reporting.groups import Rollouts, read_rollouts
from rlhf.reporting.run_folder import RunFolder
from rlhf.types import Json, Metrics

_PROMPTS, _EVALUATIONS = 12, 4
_ROLLOUT_BYTES = 32 << 20  # of rollout logs, summed over all runs on the page
_LIVE_ROLLOUT_BYTES = 8 << 20  # less, since the page is written and loaded again and again
_SCRIPT = Path(__file__).with_name("report.js")
HEADLINES = {
    "reward/mean": "Held-out reward",
    "eval/kl": "KL (nats)",
    "eval/teacher_kl": "KL to the teacher (nats a token)",
    "eval/length": "Length (tokens)",
    "eval/loss": "Held-out loss",
    "eval/accuracy": "Held-out accuracy",
    "eval/kendall_tau": "Kendall's tau",
    "eval/longer_accuracy": "Pick-the-longer accuracy",
}
_APART = {"reward": "Held-out reward", "eval/loss": "Held-out loss", "eval/accuracy": "Held-out accuracy"}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=jinja2.select_autoescape(["html.jinja"]),
    trim_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters["number"] = "{:.4g}".format
# A log can be edited, and the page must still load nothing but its own thumbnails.
_THUMBNAIL = re.compile(r"data:image/jpeg;base64,[A-Za-z0-9+/=]+")
_TEMPLATES.filters["thumbnails"] = lambda images: [image for image in images if _THUMBNAIL.fullmatch(str(image))]


def render(template: str, **values: object) -> str:
    return redact(_TEMPLATES.get_template(template).render(values))


def first_and_last(metrics: list[Metrics], quote: Callable[[str], str] = str) -> list[tuple[str, float, float]]:
    """`quote` formats a data set's name, which is the user's text."""
    metrics = comparable(metrics)
    labels = HEADLINES | {
        key: f"{label}: {quote(key.partition('/datasets/')[2])}"
        for total, label in _APART.items()
        for key in dict.fromkeys(key for row in metrics for key in row if key.startswith(f"{total}/datasets/"))
    }
    series = {label: [row[key] for row in metrics if key in row] for key, label in labels.items()}
    return [(eval_label(label, metrics), values[0], values[-1]) for label, values in series.items() if values]


def write_report(folders: Sequence[RunFolder], path: Path, with_rollouts: bool = True, is_live: bool = False) -> None:
    """A page that `is_live` reloads itself."""
    from rlhf.reporting.charts import charts  # matplotlib takes a second to import

    names = [folder.path.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else [str(folder.path) for folder in folders]
    metrics = {name: read_lines(folder.metrics) for name, folder in zip(names, folders, strict=True)}
    budget = (_LIVE_ROLLOUT_BYTES if is_live else _ROLLOUT_BYTES) // len(folders)
    runs = [
        {
            "name": name,
            "headlines": first_and_last(metrics[name]),
            "alarms": _first_alarms(metrics[name]),
            "samples": _samples_by_evaluation(folder),
            "rollouts": read_rollouts(folder.rollouts, budget) if with_rollouts else Rollouts(),
            "config": folder.config.read_text("utf-8-sig", "replace") if folder.config.is_file() else "",
        }
        for name, folder in zip(names, folders, strict=True)
    ]
    # The page allows only this script, so no text of a model's could run even if it escaped its element.
    script = _SCRIPT.read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    written = time.strftime("%Y-%m-%d %H:%M:%S %Z") if is_live else None
    page = render("report.html.jinja", runs=runs, charts=list(charts(metrics)), digest=digest, written=written)
    before, end, after = page.rpartition("</body>")  # redaction could change the script, and so its hash
    write_text(path, f"{before}<script>{script}</script>\n{end}{after}")


def _first_alarms(metrics: list[Metrics]) -> dict[str, float]:
    """For each watched reward, the iteration at which it first showed over-optimisation."""
    raised = ((key, row) for row in reversed(metrics) for key in row if key.startswith("over_optimised/") and row[key])
    return {key.removeprefix("over_optimised/"): row["iteration"] for key, row in raised}


def _samples_by_evaluation(folder: RunFolder) -> dict[str, list[dict[str, Json]]]:
    """The same first few prompts, at a few evenly spaced evaluations."""
    by_step = defaultdict(list)
    for sample in read_lines(folder.samples):
        label = f"Iteration {sample['iteration']}" if "iteration" in sample else f"Step {sample['step']}"
        by_step[label].append(sample)
    steps = list(by_step)
    chosen = [steps[round(i * (len(steps) - 1) / (_EVALUATIONS - 1))] for i in range(_EVALUATIONS)] if steps else []
    shown = min([_PROMPTS, *(len(by_step[step]) for step in chosen)])
    return {step: by_step[step][:shown] for step in chosen}
