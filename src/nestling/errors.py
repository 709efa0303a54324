"""The error that separates the user's mistakes from ours."""


class InputError(ValueError):
    """A file, flag or setting is wrong. The message names it; the command line prints it and exits with 2."""
