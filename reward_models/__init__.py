"""Things that score text: Python functions, ready rules, sequence classifiers and Triton servers."""
