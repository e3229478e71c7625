"""How every child process begins, before the module that it is to run imports anything."""

import runpy
import sys

from engine.utils.process import quieten_collector

if __name__ == "__main__":
    quieten_collector()
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
