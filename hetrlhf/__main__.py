"""`python -m hetrlhf`."""

from hetrlhf.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
