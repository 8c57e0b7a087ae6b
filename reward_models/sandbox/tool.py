"""The sandbox as a tool for the policy."""

from reward_models.sandbox.bubblewrap import run_program

_ERROR_CHARACTERS = 2000


def run_python(code: str) -> str:
    """Runs a Python program and returns what it printed. Nothing is kept between calls, and there is no network.

    Args:
        code: The program.
    """
    result = run_program(code)
    parts = [result.stdout.rstrip(), result.stderr[-_ERROR_CHARACTERS:].rstrip()]
    if result.exceeded:  # first, since a long result is cut at its end
        parts.insert(0, f"The program was stopped at its limit on {result.exceeded}.")
    elif result.status and not result.stderr:
        parts.append(f"The program exited with status {result.status}.")
    return "\n".join(filter(None, parts)) or "The program printed nothing."
