"""The example with F1, AUROC, a scheduler and config groups, against figures worked out from its saved weights."""

import importlib
import math
import statistics

import pytest
import torch
from driving import ROOT, sweep

HOME = ROOT / "examples" / "text_classifier"
STEPS = 40


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    grid = ["model=bag,conv", "lr=0.001,0.05", "seed=0,1", "world_size=1,3"]
    grid += ["exclude=world_size=3,lr=0.001", "exclude=world_size=3,model=conv"]
    folder = tmp_path_factory.mktemp("classifier") / "sweep"
    return sweep(folder, *grid, f"steps={STEPS}", "save_weights=true", "best_by=auroc", "-cd", HOME / "conf", cwd=ROOT)


@pytest.fixture(scope="module")
def true(ran):
    """By cell. Each line is classified alone, and AUROC is the area under the curve itself."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(HOME)
        models, held_out = importlib.import_module("models"), importlib.import_module("task").examples(4096)[::8]
    found = {}
    for cell in ran.cells:
        model = models.BagOfWords(4096, 16) if cell["keys"]["model"] == "bag" else models.Convolutional(4096, 16, 0)
        model.load_state_dict(torch.load(ran.path(cell) / "weights.pt"))
        with torch.no_grad():
            ranked = sorted(((model(tokens[None]).item(), label) for tokens, label in held_out), reverse=True)
        said, positives = [label for logit, label in ranked if logit > 0], sum(label for _, label in ranked)
        hits = area = 0
        for _, label in ranked:
            hits, area = hits + label, area + (0 if label else hits)
        f1 = statistics.harmonic_mean([sum(said) / max(1, len(said)), sum(said) / positives])
        found[cell["id"]] = {"f1": f1, "auroc": area / positives / (len(ranked) - positives)}
    return found


def test_its_metrics_are_those_of_the_saved_weights_at_1_and_3_ranks(ran, true):
    assert {cell["config"]["world_size"] for cell in ran.cells} == {1, 3}
    for cell in ran.cells:
        assert cell["verdict"] == "equivalent"
        assert {name: cell["metrics"][name] for name in ("f1", "auroc")} == pytest.approx(true[cell["id"]], abs=1e-4)
        rates = [cell["config"]["lr"] * (1 + math.cos(math.pi * done / STEPS)) / 2 for done in range(STEPS)]
        assert [row["lr"] for row in ran.history(cell)[1:]] == pytest.approx(rates)


def test_a_search_names_the_best_setting(ran, true):
    scores = {}
    for cell in ran.cells:
        keys = cell["keys"]
        scores.setdefault((keys["model"], keys["lr"], keys["world_size"]), []).append(true[cell["id"]]["auroc"])
    best, highest = ran.results["best"], max(map(statistics.mean, scores.values()))
    (named,) = {
        tuple(c["keys"][k] for k in ("model", "lr", "world_size")) for c in ran.cells if c["id"] in best["cells"]
    }
    assert statistics.mean(scores[named]) == pytest.approx(highest, abs=1e-4) == best["mean"]
    assert best["std"] == pytest.approx(statistics.stdev(scores[named]), abs=1e-4) and best["config"]["lr"] == 0.05
