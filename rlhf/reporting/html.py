"""report.html: curves and samples in one file that needs no network and runs no script."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import jinja2

from rlhf.errors import redact
from rlhf.reporting.run_folder import RunFolder, read_lines
from rlhf.types import Json, Metrics

_PROMPTS, _MOMENTS = 12, 4
HEADLINES = {
    "reward/mean": "Held-out reward",
    "eval/kl": "KL (nats)",
    "eval/length": "Length (tokens)",
    "eval/loss": "Held-out loss",
    "eval/accuracy": "Held-out accuracy",
    "eval/kendall_tau": "Kendall's tau",
    "eval/longer_accuracy": "Pick-the-longer accuracy",
}


def render(template: str, **values: object) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=template.endswith(".html.jinja"), trim_blocks=True)
    return redact(environment.get_template(template).render(values))


def first_and_last(metrics: list[Metrics]) -> list[tuple[str, float, float]]:
    series = {label: [row[key] for row in metrics if key in row] for key, label in HEADLINES.items()}
    return [(label, values[0], values[-1]) for label, values in series.items() if values]


def write_report(folders: Sequence[RunFolder], path: Path) -> None:
    from rlhf.reporting.charts import charts  # matplotlib takes a second to import

    names = [folder.path.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else [str(folder.path) for folder in folders]
    metrics = {name: read_lines(folder.metrics) for name, folder in zip(names, folders, strict=True)}
    runs = [
        {
            "name": name,
            "headlines": first_and_last(metrics[name]),
            "samples": _samples_by_step(folder),
            "config": folder.config.read_text(encoding="utf-8") if folder.config.is_file() else "",
        }
        for name, folder in zip(names, folders, strict=True)
    ]
    path.write_text(render("report.html.jinja", runs=runs, charts=list(charts(metrics))), encoding="utf-8")


def _samples_by_step(folder: RunFolder) -> dict[int, list[dict[str, Json]]]:
    """The same first few prompts, at a few evenly spread evaluations."""
    by_step = defaultdict(list)
    for sample in read_lines(folder.samples):
        by_step[sample["step"]].append(sample)
    steps = list(by_step)
    chosen = sorted({steps[round(i * (len(steps) - 1) / (_MOMENTS - 1))] for i in range(_MOMENTS)}) if steps else []
    shown = min([_PROMPTS, *(len(by_step[step]) for step in chosen)])
    return {step: by_step[step][:shown] for step in chosen}
