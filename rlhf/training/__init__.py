"""The one loop, the engines under it, and what keeps a run alive: checkpoints and guards."""
