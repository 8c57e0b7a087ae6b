"""Things that score text: Python functions, ready rules, sequence classifiers, judges and Triton servers."""
