"""A process that imports torch while the driver is still reading its command line, and then runs the driver's job.

Its standard input names the job, or ends if there is none for it.
"""

import json
import sys

from sweepgrad.jobs.forked import import_torch
from sweepgrad.jobs.supervisor import supervise

if __name__ == "__main__":
    import_torch(threads=int(sys.argv[1]), script=True)
    if named := sys.stdin.readline():
        supervise(*json.loads(named))
