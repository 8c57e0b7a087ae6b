"""Things that score text: Python functions, ready rules, sequence classifiers, judges and Triton servers."""

import rlhf  # noqa: F401  (it keeps the earlier module names of this package)
