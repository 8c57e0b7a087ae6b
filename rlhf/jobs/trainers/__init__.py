"""Each trainer's job: what it checks, and what it builds."""
