"""The checks and the derived defaults that come before training."""
