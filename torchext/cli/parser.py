"""The parser that every command's arguments go into."""

import argparse
from typing import Any, NoReturn

from torchext.errors import UsageError


class Parser(argparse.ArgumentParser):
    """Raises in place of exiting. Subparsers inherit this, and with it the --json flag."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(**{**options, "allow_abbrev": False})
        self.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON document"
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, hint=f"{self.prog} --help")
