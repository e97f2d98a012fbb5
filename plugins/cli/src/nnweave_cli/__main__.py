"""Starts the `nnweave` command, which is also `python -m nnweave_cli`."""

import sys


def start() -> None:
    try:
        from nnweave_cli.main import main
    except KeyboardInterrupt:  # the imports are slow, and click is not yet in charge
        sys.exit("\nAborted!")
    main(prog_name="nnweave")


if __name__ == "__main__":
    start()
