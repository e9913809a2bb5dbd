"""`sweepgrad tune`: find the fastest layout that trains the same. docs/tune.md is the manual.

space.py says which layouts there are, obstacles.py which are ruled out, and search.py which to run next. stages.py runs
them, and answer.py concludes.
"""

from sweepgrad.tuning.space import is_left_open
from sweepgrad.tuning.stages import run

__all__ = ["is_left_open", "run"]
