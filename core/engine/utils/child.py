"""How every child process begins, before the module that it is to run imports anything."""

import runpy
import sys

from engine.utils.process import quieten_collector
from engine.utils.stderr import never_block_on_stderr

if __name__ == "__main__":
    quieten_collector()
    never_block_on_stderr()
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
