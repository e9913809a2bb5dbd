"""The words of `resume_with`: variables, arguments, and the paths among them."""

import os
import re
import shlex
from dataclasses import dataclass

from sweepgrad.errors import BadInput
from sweepgrad.spec import launch

EXAMPLE = "--resume-with='--resume out/last.pt'"
VARIABLE = re.compile(r"([A-Z_][A-Z\d_]*)=(.*)", re.DOTALL)  # In lower case it is an argument, as Hydra's are.
FILE_NAME = re.compile(r"[^/]+\.[A-Za-z]\w*")
QUOTED = re.compile(r"""'[^']*'|"(\\.|[^"\\])*"|\\.""")
SHELL_SYNTAX = re.compile(r"(?<!\S)\d?[|&;<>]+|;(?!\S)|\$[({A-Za-z_]\w*|`")


@dataclass(frozen=True)
class ResumeWords:
    variables: dict[str, str]
    arguments: list[str]  # They follow the script's own.

    @classmethod
    def read(cls, text: str) -> "ResumeWords":
        """Raises BadInput for words that cannot make a script resume."""
        try:
            words = shlex.split(text.replace("\\\n", ""))
        except ValueError as error:
            raise BadInput(f"resume_with= cannot be split into words: {error}. Quote it as in {EXAMPLE}.") from None
        if found := SHELL_SYNTAX.search(QUOTED.sub("_", text)):
            raise BadInput(
                f"resume_with= holds {found[0]}, which only a shell understands. Write the words out, as in {EXAMPLE}."
            )
        variables = {}
        while words and (variable := VARIABLE.fullmatch(words[0])):
            variables[variable[1]] = variable[2]
            words = words[1:]
        if words and _begins_a_command(words):
            raise BadInput(
                f"resume_with= begins with {words[0]}, as a whole command does. Give only the words that are added to "
                f"resume, as in {EXAMPLE}, or --resume-with='' if the script resumes by itself."
            )
        return cls(variables, words)

    def paths(self, workdir: str) -> list[str]:
        """The words that look like a path, made absolute. They need not exist yet."""
        values = [*self.variables.values(), *(word.split("=", 1)[-1] for word in self.arguments)]
        paths = [os.path.expanduser(value) for value in values if "/" in value or FILE_NAME.fullmatch(value)]
        parts = (os.path.split(os.path.abspath(os.path.join(workdir, path))) for path in paths if "://" not in path)
        return [os.path.join(os.path.realpath(folder), name) for folder, name in parts]


def _begins_a_command(words: list[str]) -> bool:
    is_a_script = words[0].endswith(".py") and "=" not in words[0]
    return (
        is_a_script
        or bool(launch.PYTHON.fullmatch(words[0]))
        or os.path.basename(words[0]) in (*launch.LAUNCHERS, *launch.REFUSED, *launch.FOR_A_SHELL)
    )
