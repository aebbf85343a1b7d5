"""The one exception that means "the input is wrong", as opposed to "the program is wrong"."""

from hetrlhf.addresses import without_secrets


class InputError(ValueError):
    """Bad data, settings or run folder. The command line prints its message without a traceback."""

    def __init__(self, message: str = "") -> None:
        # Messages quote what was typed and what libraries say of it, and end up in logs.
        super().__init__(without_secrets(message))
