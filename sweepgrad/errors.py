"""The two kinds of mistake that a user can mend."""


class BadInput(Exception):
    """The command cannot run as typed. Shown without a traceback; the exit status is 2."""


class TaskError(Exception):
    """The task or script is wrong in every layout, so the cells that share it need not be tried."""
