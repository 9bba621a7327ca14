"""Entry point of the `splitserve` command."""

import sys

from paged_engine.core.errors import SetupError
from splitserve.command.app import app


def main() -> None:
    try:
        app(prog_name="splitserve")
    except SetupError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
