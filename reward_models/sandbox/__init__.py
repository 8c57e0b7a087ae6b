"""Runs Python that a model wrote, in a bubblewrap sandbox."""

from reward_models.sandbox.bubblewrap import CONCURRENCY, Limits, Result, SandboxFault, check_sandbox, run_program
from reward_models.sandbox.tool import run_python

__all__ = ["CONCURRENCY", "Limits", "Result", "SandboxFault", "check_sandbox", "run_program", "run_python"]
