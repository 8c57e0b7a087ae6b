"""Runs a list of jobs in one launch, since starting the ranks takes longer than a tiny run."""

import functools
import json
import os
import sys
from pathlib import Path

import cpuinfo
import kit

import rlhf
from reward_models.functions import import_function
from rlhf.reporting import charts
from rlhf.training.engines.base import LossModule

charts.charts = lambda runs: []
cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # it takes a second, for each optimizer
forward = LossModule.forward
for name, trainer, config, nan_on_rank_1 in json.loads(Path(sys.argv[1]).read_text()):
    import_function(f"{kit.REWARDS}:reset")()
    spoils = iter([float("nan")] if nan_on_rank_1 and os.environ["RANK"] == "1" else [])
    LossModule.forward = lambda *arguments, spoils=spoils: forward(*arguments) * next(spoils, 1)
    try:
        rlhf.train(config, trainer=trainer)
        outcome = "done"
    except (rlhf.RunError, rlhf.InputError) as error:
        outcome = str(error)
    Path(f"{name}.{os.environ['RANK']}.outcome").write_text(outcome)
