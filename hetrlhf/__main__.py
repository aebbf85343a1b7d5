"""The `hetrlhf` program, also run as `python -m hetrlhf`."""

import gc

from hetrlhf.cli.main import main


def program() -> int:
    # The libraries make a million objects that live to the end. Searching those for garbage, over and over
    # while they load and once more at exit, is a third of a short command.
    gc.set_threshold(700, 10, 1000)
    try:
        return main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    raise SystemExit(program())
