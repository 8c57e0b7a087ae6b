"""Reinforcement learning: the maths, the objectives made of it, and the iteration that they share."""
