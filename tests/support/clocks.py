"""A stand-in for the pool of child processes in which `engine tune` times kernels."""

import contextlib


class MadeUpPool(contextlib.nullcontext):
    def __init__(self, judge):
        super().__init__(self)
        self._judge = judge

    def run(self, trials, alone=False):
        for trial in trials:
            assert alone == (trial.task == "time")
            yield self._judge(trial)
