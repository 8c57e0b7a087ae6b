"""`python -m simulated_cuda MODULE ...` runs a module as on a bare GPU machine, and so do the selftest's processes."""

import os
import runpy
import sys
from importlib.metadata import Distribution

MISSING, discover = ("datasets", "deepspeed", "bitsandbytes"), Distribution.discover
sys.modules.update(dict.fromkeys(MISSING))
Distribution.discover = lambda **query: iter(()) if query.get("name") in MISSING else discover(**query)

from rlhf.backends.cuda import flash  # noqa: E402
from rlhf.selftest import checks, report  # noqa: E402
from simulated_cuda import simulated_gpu  # noqa: E402

if os.environ.get("WRONG_FLASH"):  # it forgets all but its last block of keys, which a short probe would not notice
    right = flash.varlen_attn
    flash.varlen_attn = lambda *inputs, window_size, **options: right(*inputs, window_size=(128, 0), **options)
for command in (report.WORKER, checks.TWO_RANKS):
    command.insert(-1, "simulated_cuda")
del sys.argv[0]
with simulated_gpu():
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
