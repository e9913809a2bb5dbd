"""argparse, with its complaints raised like any other bad input."""

import argparse
from typing import NoReturn

from sweepgrad.errors import BadInput


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See `{self.prog} --help`.")
