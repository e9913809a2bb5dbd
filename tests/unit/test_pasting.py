"""A command from a web page works like the clean one, or is told which character is wrong."""

import shlex

import pytest

from sweepgrad.errors import BadInput
from sweepgrad.spec import pasting

CLEAN = ["torchrun", "t.py", "--lr", "1", "--name", "it\u2019s  \u2013 a b"]


@pytest.mark.parametrize(
    "pasted",
    [
        "$ torchrun t.py --lr 1",
        "$\xa0torchrun\xa0t.py --lr\xa01",
        "\ufefftorchrun t.py \\\r\n  --lr 1 \\ \r\n",
        "torchrun t.py \\   --lr 1",
        "torchrun t.py\\ --lr 1",
    ],
)
def test_pasted_text_is_tidied_outside_its_quotes(pasted):
    text = pasting.tidy("script", f"{pasted} --name '{CLEAN[-1]}'\r\n")
    assert shlex.split(text) == CLEAN


def test_words_are_tidied_after_the_shell_has_split_them():
    assert pasting.tidy_words(["$", "torchrun\xa0t.py", " ", " --lr", "1\r", "\\", "--name", CLEAN[-1]]) == CLEAN


@pytest.mark.parametrize(
    ("word", "name"),
    [("\u2013lr", "en dash"), ("-\u2014lr=3", "em dash"), ("--name=\u201ca\u201d", "left double quotation mark")],
)
def test_a_character_that_only_looks_right_is_named(word, name):
    with pytest.raises(BadInput, match=name):
        pasting.tidy("script", f"python t.py {word}")
    with pytest.raises(BadInput, match=name):
        pasting.tidy_words(["python", "t.py", word])
