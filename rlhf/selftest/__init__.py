"""`rlhf selftest`: what this machine computes, and how fast, with random models and no download."""
