"""argparse, with its complaints raised like any other bad input."""

import argparse
from typing import NoReturn

from sweepgrad.errors import BadInput
from sweepgrad.secrets import hidden as secrets


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{secrets.of_input(None, commands=[message]).message(message)}. See `{self.prog} --help`.")
