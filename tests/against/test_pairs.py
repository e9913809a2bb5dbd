"""A script is held against another command, on real ranks. Choose a pair with -k."""

import shlex

import pairs
import pytest
from driving import causes

NAMES = [
    pytest.param(name, marks=[] if "always" in pair else pytest.mark.thorough) for name, pair in pairs.PAIRS.items()
]


@pytest.mark.parametrize("name", NAMES)
def test_a_pair_gets_its_known_answer(name, audit, tmp_path):
    pair, (old, new) = pairs.PAIRS[name], pairs.write(name, tmp_path)
    (cell,) = audit(*pair.get("options", ()), "--against", old, *shlex.split(new)).cells
    texts = [*(cause["evidence"] for cause in cell["causes"]), cell["reason"] or "", *cell["unjudged"], *cell["notes"]]
    differing = [line for line in cell["side_by_side"] if line["answer"] == "differs"]
    found = " ".join([cell["verdict"], *causes(cell)]), [line["name"] for line in differing]
    assert found == (pair.get("answer", "equivalent"), pair.get("differs_in", [])), " | ".join(texts)
    assert pair.get("says", "") in " ".join(texts)
    assert "twin" not in " ".join([*texts, *(cause["fix"] for cause in cell["causes"])])
    for text, site in zip(pair.get("lines", ()), ("other_site", "site"), strict=False):
        file, number = differing[0][site].split(":")
        assert text in (tmp_path / file).read_text().splitlines()[int(number) - 1]
