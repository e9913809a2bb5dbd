"""The two kinds of mistake that a user can mend."""


class BadInput(ValueError):
    """A sweep cannot run as it was asked for. The command line shows this without a traceback, and exits with 2."""


class TaskError(Exception):
    """The task or script is wrong in every layout, so the cells that share it need not be tried."""
