"""This process's environment variables, read safely while another thread may be changing them to start a job."""

import os
import threading

LOCK = threading.RLock()  # Sweeps may be run from several threads. Whoever changes a variable for a while holds it.


def current() -> dict[str, str]:
    """A copy, without what another thread has changed to start a job."""
    with LOCK:
        return dict(os.environ)
