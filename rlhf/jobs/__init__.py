"""Each command's work from start to end: check the input, build the parts, run them, and export."""
