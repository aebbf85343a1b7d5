"""The `hetrlhf` program, also run as `python -m hetrlhf`."""

import atexit
import gc
import os
import sys
from contextlib import suppress

from hetrlhf.cli.main import main


def program() -> int:
    # The libraries make a million objects that live to the end. Searching those for garbage, over and over
    # while they load and once more at exit, is a third of a short command.
    gc.set_threshold(700, 10, 1000)
    status = None

    @atexit.register  # before the libraries' handlers, and so it runs after them
    def leave() -> None:
        """Skip the interpreter's teardown. After `gc.freeze` instead, Triton would print a page of leaks."""
        if status is not None:
            with suppress(OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(status)

    # A member's name may be outside the output's encoding, as in a pipe on Windows.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = main()
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else None
        raise
    return status


if __name__ == "__main__":
    raise SystemExit(program())
