"""The programs: the `rlhf` command and one script per trainer."""
