"""W&B: a copy of what lies in a sweep's folder. docs/wandb.md is the manual.

The SDK only ever runs in a worker process, which can be abandoned at any moment. Nothing imported here imports it.
"""

from sweepgrad.tracking.account import resolve, server
from sweepgrad.tracking.driver import conclude, links, missing, start, sync, try_server
from sweepgrad.tracking.process import publishing

__all__ = ["conclude", "links", "missing", "publishing", "resolve", "server", "start", "sync", "try_server"]
