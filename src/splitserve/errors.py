"""The error that reaches an operator as one line instead of a traceback."""


class SetupError(Exception):
    """A model, setting or machine that cannot be served. The message names the cause and the fix."""
