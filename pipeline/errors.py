"""Failures that the user can act on. The command line shows each as one line."""


class UsageError(ValueError):
    """The call is wrong: a bad option, a missing input, unusable weights. Nothing was changed."""


class RunError(RuntimeError):
    """A sound call could not finish. What was committed stays, and a rerun continues."""
