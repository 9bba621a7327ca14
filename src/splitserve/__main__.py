"""Entry point of the `splitserve` command."""

import sys

from splitserve.cli.app import app
from splitserve.errors import SetupError


def main() -> None:
    try:
        app(prog_name="splitserve")
    except SetupError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
