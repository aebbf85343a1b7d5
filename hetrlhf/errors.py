"""The one exception that means "the input is wrong", as opposed to "the program is wrong"."""


class InputError(ValueError):
    """Bad data, settings or run folder. The command line prints its message without a traceback."""
