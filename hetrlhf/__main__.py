"""The `hetrlhf` program, also run as `python -m hetrlhf`."""

import gc
import sys

from hetrlhf.cli.main import main


def program() -> int:
    # The libraries make a million objects that live to the end. Searching those for garbage, over and over
    # while they load and once more at exit, is a third of a short command.
    gc.set_threshold(700, 10, 1000)
    # A member's name may be outside the output's encoding, as in a pipe on Windows.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        return main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    raise SystemExit(program())
