"""Keep a script's runs from changing the user's files and services. docs/audit.md is the manual.

Each rank has a tracer: its parent process, at which the kernel stops every system call that names a file or an
address, whichever thread, library or program makes it. `entry.py` starts it, and `aftermath.py` clears up.
"""
