from rlhf.__main__ import main

main("rl")
