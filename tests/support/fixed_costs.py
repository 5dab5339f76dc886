"""Runs the `stagewise` command with a scheduler that takes every step to cost the same, and a guess to cost nothing.

What it drafts then does not depend on how busy the machine is.
"""

from stagewise import cli
from stagewise_router.scheduling.scheduler import Scheduler
from stagewise_router.scheduling.speculation import DraftPolicy

if __name__ == "__main__":
    observe = Scheduler.observe
    Scheduler.observe = lambda self, step, bottleneck, trip: observe(self, step, 0.01, 0.03)
    DraftPolicy.time_drafter = lambda *_: None
    cli.main()
