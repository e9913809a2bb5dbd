"""Seed groups, the best setting, a baseline and the fastest cell, from made-up folders."""

import json
from dataclasses import replace

import pytest
from made_up import differs, sweep

import sweepgrad
from sweepgrad import Results
from sweepgrad.analysis import direction, seeds
from sweepgrad.report import findings, markdown, table
from sweepgrad.report.search import best as best_in_words
from sweepgrad.report.speed import fastest

SEEDS = [0, 1, 2]
ACCURACY = {0.1: [0.60, 0.61, 0.62], 0.2: [0.91, 0.92, 0.93], 0.3: [0.85, 0.94, 0.88]}


def accuracy(cell):
    return {"metrics": {"loss": 1 - ACCURACY[cell.lr][cell.seed], "accuracy": ACCURACY[cell.lr][cell.seed]}}


def search(folder, record=accuracy, **keys):
    return sweep(folder, record, **{"lr": list(ACCURACY), "seed": SEEDS, "best_by": "accuracy"} | keys)


def test_seeds_are_grouped_and_the_best_is_named_in_every_form(tmp_path):
    results = search(tmp_path)
    group, best = results.seed_groups[1], results.best
    assert (group.label, group.keys, group.seeds) == ("lr=0.2", {"lr": 0.2}, SEEDS)
    assert (group.mean["accuracy"], group.std["accuracy"]) == pytest.approx((0.92, 0.01)) == (best.mean, best.std)
    assert (best.config.lr, best.seeds, best.cells, best.tied_with) == (0.2, SEEDS, group.cells, ["lr=0.3"])
    for shown in (" ".join(str(results).split()), markdown.render(results), results._repr_html_()):
        assert "0.6100 ± 0.01" in shown and "(higher is better): lr=0.2" in shown
        assert "within the noise of lr=0.3" in shown and "Fastest" not in shown
    stored = json.loads(json.dumps(replace(results, provenance={"torch": "2"}).to_json()))
    assert vars(Results.from_json(stored, results.dir)) == vars(results) | {"provenance": {"torch": "2"}}
    assert sweep(tmp_path / "plain", accuracy, lr=[0.1, 0.2]).to_json()["best"] is None


@pytest.mark.parametrize(
    ("typed", "lr"),
    [("EVAL/Accuracy", 0.2), ("eval/loss", 0.2), ("Min: accuracy", 0.1), ("max:eval/loss", 0.1)],
)
def test_best_by_as_people_type_it(tmp_path, typed, lr):
    assert search(tmp_path, best_by=typed, seed=0).best.config.lr == lr


def test_a_name_gives_a_direction_only_where_it_is_plain():
    names = {
        "min": "loss loss/accuracy dice_loss top5_error error_rate valPPL perplexity wer",
        "max": "accuracy F1 f1_macro AUROC roc_auc recall@5 rouge1 top5_acc error_f1 r2",
        None: "neg_mse one_minus_accuracy 1-f1 accuracy_drop accuracy_std loss_reduction false_positive_rate score",
    }
    assert {way: {direction.by_name(name) for name in own.split()} for way, own in names.items()} == {
        way: {way} for way in names
    }


@pytest.mark.parametrize(
    ("start", "lr", "words"), [(0, 0.2, "raised it"), (1, 0.1, "lowered it"), (0.7, None, "max:x")]
)
def test_an_unknown_name_follows_training_or_is_asked_about(tmp_path, start, lr, words):
    def record(cell):
        first = {"step": 0, "eval/loss": 2, "eval/x": start}
        return {"metrics": {"loss": 1, "x": ACCURACY[cell.lr][cell.seed]}, "history": [first]}

    results = search(tmp_path, record, best_by="x")
    assert (results.best and results.best.config.lr) == lr and words in best_in_words(results)


def test_a_name_that_no_cell_reports(tmp_path):
    results = search(tmp_path, best_by="acuracy", seed=0)
    assert results.best is None and "only loss, accuracy. Did you mean accuracy?" in best_in_words(results)


def test_noise_is_judged_by_a_t_test_and_one_seed_cannot_tell(tmp_path):
    # With three seeds each and a deviation of 1, scipy.stats.ttest_ind gives p = 0.05 at a gap of 2.267.
    assert [seeds.within_noise([-1, 0, 1], [gap - 1, gap, gap + 1]) for gap in (2.26, 2.28)] == [True, False]
    assert "by more than the spread" in best_in_words(search(tmp_path / "a", lr=[0.1, 0.2]))
    alone = search(tmp_path / "b", seed=0)
    assert alone.best.std is None and not alone.seed_groups and "One seed cannot tell" in best_in_words(alone)


@pytest.mark.parametrize(
    ("mishap", "words"),
    [
        (None, "it has not finished in 1 of 3 seeds, though it shows 0.9150"),
        ({"error": {"rank": 0, "exception": "x", "traceback": "", "log": "x"}}, "it failed in 1 of 3 seeds"),
        ({"metrics": {"loss": None, "accuracy": None}}, "accuracy was not finite in 1 of 3 seeds"),
        ({"metrics": {"accuracy": 1.0}} | differs("metric_mismatch"), "its metrics are computed wrongly"),
    ],
)
def test_a_setting_does_not_win_on_its_lucky_seeds_or_a_wrong_number(tmp_path, mishap, words):
    results = search(tmp_path, lambda cell: mishap if (cell.lr, cell.seed) == (0.2, 2) else accuracy(cell))
    assert results.best.label == "lr=0.3" and f"Left out: lr=0.2, as {words}" in best_in_words(results)


def test_a_winner_with_a_bug_or_a_metric_that_is_no_mean_is_warned_of(tmp_path):
    note = {"remarks": [{"kind": "note", "id": "metric_is_no_mean", "text": "", "about": "accuracy"}]}
    results = search(tmp_path, lambda cell: accuracy(cell) | (differs("gradient_scale") if cell.lr == 0.2 else note))
    said = best_in_words(results)
    assert results.best.label == "lr=0.2" and "has a bug (gradient_scale)" in said
    assert "best with no bug found is lr=0.3" in said and "averaged over batches" in said


def test_other_layouts_of_the_winner_are_ties_that_hide_no_lead(tmp_path):
    said = best_in_words(search(tmp_path, lr=[0.1, 0.2], sync=["never", "last"]))
    assert "better): sync=last lr=0.2" in said and "tied with sync=never lr=0.2" in said and "It leads" in said


def test_a_config_group_names_a_baseline_and_the_best(tmp_path):
    (tmp_path / "model").mkdir()
    for name, width in (("small", 8), ("large", 64)):
        (tmp_path / "model" / f"{name}.yaml").write_text(f"# @package task_args\nwidth: {width}\n")
    keys = {"config_dir": tmp_path, "model": ["small", "large"], "baseline": "model=small", "best_by": "f1"}
    results = sweep(tmp_path / "sweep", lambda cell: {"metrics": {"f1": cell.task_args["width"]}}, **keys)
    assert results.best.config.model == "large" and fastest(results) is None
    assert [(row["model"], row["vs_baseline/f1"]) for row in results.rows()] == [("small", 0), ("large", 56)]


def test_a_scripts_watched_number(tmp_path):
    (tmp_path / "train.py").touch()
    keys = {"script": f"{tmp_path}/train.py --lr {{lr}} --seed {{seed}}", "best_by": "Accuracy"}
    assert "Best by printed accuracy" in best_in_words(search(tmp_path / "a", watch="accuracy", **keys))


@pytest.mark.parametrize("typed", ["world_size=1,lr=0.1", "LR=1e-1 world_size=1", "id"])
def test_a_baseline_is_matched_seed_by_seed_and_may_be_a_reference(tmp_path, typed):
    if typed == "id":
        typed = search(tmp_path / "first", world_size=4).references[0].id
    results = search(tmp_path / "sweep", world_size=4, baseline=typed)
    by_id = {cell.id: cell for cell in results.references}
    for cell in results.cells:
        lr, seed = cell.config.lr, cell.config.seed
        assert by_id[cell.baseline].keys == {"seed": seed, "lr": 0.1}
        assert cell.figures["vs_baseline/accuracy"] == pytest.approx(ACCURACY[lr][seed] - ACCURACY[0.1][seed])
    assert (
        "Δ accuracy" in str(results) and "+0.31" in str(results) and "with the same seed" in findings.setting(results)
    )


def test_a_faults_effect_is_never_taken_from_the_baseline(tmp_path):
    def record(cell):
        return accuracy(cell) | (differs("gradient_scale") if cell.world_size > 1 else {})

    (finding,) = findings.findings(search(tmp_path, record, world_size=[1, 2], baseline="world_size=1,lr=0.1,seed=0"))
    assert finding.effect == "final accuracy 0, held-out loss 0 against the reference"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"baseline": "lr=0.5"}, "matches no cell.*world_size=1 seed=0 lr=0.1"),
        ({"baseline": "abcdef"}, "matches no cell"),
        ({"baseline": "world_size=1"}, "matches 2 settings"),
        ({"baseline": "wordl_size=1"}, "Did you mean world_size"),
        ({"baseline": "world_size=one"}, "In baseline=world_size=one, .*whole number"),
        ({"baseline": "world_size=128,lr=0.1"}, "cannot run"),
        ({"best_by": "max:"}, "name a held-out metric"),
    ],
)
def test_what_names_nothing_is_refused_before_anything_runs(tmp_path, keys, words):
    with pytest.raises(ValueError, match=words):
        sweepgrad.run(dir=tmp_path / "sweep", world_size=[1, 128], lr=[0.1, 0.2], seed=[0, 1], **keys)
    assert not (tmp_path / "sweep").exists()


def timed(cell):
    """Two ranks are twice as fast, and the worst rate happens to be the fastest of all."""
    return accuracy(cell) | {"samples_per_second": 100 * cell.world_size * (9 if cell.lr == 0.1 else 1)}


@pytest.mark.parametrize(
    "other",
    [
        {"lr": [0.1, 0.2]},
        {"effective_batch": [32, 64]},
        {"task_args": [{"width": 8}, {"width": 64}]},
        {"clip": ["none", "after_sync"]},
        {"micro_batch": 8, "world_size": [1, 2]},
    ],
)
def test_cells_that_train_different_things_do_not_race(tmp_path, other):
    assert fastest(sweep(tmp_path, timed, **{"lr": 0.1} | other)) is None


def test_the_fastest_is_sought_only_among_ways_to_run_the_best(tmp_path):
    said = fastest(search(tmp_path / "a", timed, world_size=[1, 2]))
    assert said == "Fastest equivalent way to run the best setting: world_size=2 lr=0.2, at 200 samples/s."
    said = fastest(search(tmp_path / "b", timed, world_size=[1, 2], best_by=None))
    assert "does not say which trains better" in said and said.count("Fastest at lr=") == 3


def test_loading_counts_where_it_would_be_the_limit(tmp_path):
    def record(cell):
        speeds = {"samples_per_second": 400 if cell.num_workers else 13_003, "timing_caveat": "loading is the limit"}
        return speeds | {"loading_samples_per_second": 300 if cell.num_workers else 100}

    results = sweep(tmp_path, record, num_workers=[0, 4])
    assert "num_workers=4, at 300 samples/s once loading the data is counted" in fastest(results)
    assert "~13,003" in str(results) and "~ not representative: loading is the limit.\n" in str(results)


def test_a_search_with_no_references_is_not_a_wall_of_doubts(tmp_path):
    doubt = {"verdict": "inconclusive", "remarks": [{"kind": "doubt", "id": "no_reference", "text": "None was run."}]}
    results = search(tmp_path, lambda cell: timed(cell) | doubt, world_size=[2, 4], reference="none")
    assert not findings.findings(results) and findings.tally(results) == "18 cells: 18 with no fault found"
    assert str(results).count("inconclusive") == 1 and "world_size=4 lr=0.2" in fastest(results)


def test_a_reference_that_accumulated_is_described_as_it_ran(tmp_path):
    def record(cell):
        note = {"kind": "note", "id": "reference_accumulates", "text": "The reference took 4 pieces."}
        return {"resolved": {"accum_steps": 4}, "remarks": [note]} if (cell.world_size, cell.lr) == (1, 0.2) else {}

    results = sweep(tmp_path, record, world_size=2, lr=[0.1, 0.2])
    assert "has world_size=2 accum_steps=1; the reference has world_size=1 accum_steps=1 or 4." in findings.setting(
        results
    )
    assert "The reference took 4 pieces." in str(results)


@pytest.mark.parametrize("width", [40, 60, 80, 100])
def test_the_users_metrics_stay_in_a_narrow_terminal(tmp_path, width):
    own = {name: 0.1111 * n for n, name in enumerate(["f1", "auroc", "balanced_accuracy", "recall", "mcc", "kappa"], 1)}
    record = {"metrics": {"loss": 1.0, "loss/a": 0.25, "loss/b": 0.75} | own} | differs("clip_before_unscale")
    results = sweep(tmp_path, lambda cell: record, world_size=[1, 2], lr=[0.1, 0.2])
    lines = [line.plain for line in table.lines(results, {}, width)]
    assert all(len(part) <= width for line in lines for part in line.splitlines())
    assert all(any(name in line for line in lines) for name in own)
    assert all(sum(f"{value:.4f}" in line for line in lines) == 4 for value in own.values())


def test_rows_are_flat_and_alike(tmp_path):
    arguments = [{"width": {"a": [1, 2], "b": {"c": 3}}}, {"dropout": 0.5}]
    first, second = sweep(tmp_path, lambda cell: {}, task_args=arguments).rows()
    assert list(first) == list(second) and not any(isinstance(value, dict | list) for value in first.values())
    assert [first[f"task_args.{name}"] for name in ("width.a", "width.b.c", "dropout")] == ["[1, 2]", 3, None]


def test_a_fault_has_no_effect_to_show_against_a_reference_that_shares_it(tmp_path):
    results = sweep(tmp_path, lambda cell: differs("batch_dependent"), world_size=2, seed=range(12))
    assert "batch_dependent" in str(results) and "effect:" not in str(results)
    assert str(results).count("(reference)") == 12


def test_a_diverged_setting_does_not_win(tmp_path):
    diverged = {"metrics": {"accuracy": 0.9}, "remarks": [{"kind": "note", "id": "diverged", "text": ""}]}
    keys = {"lr": [0.1, 1e30], "best_by": "eval_accuracy"}
    results = sweep(tmp_path, lambda cell: diverged if cell.lr > 1 else {"metrics": {"accuracy": 0.6}}, **keys)
    assert results.best.config.lr == 0.1 and "as its loss was not finite" in best_in_words(results)


def test_a_swept_key_that_changed_no_number_is_named(tmp_path):
    results = sweep(tmp_path, lambda cell: {"loss": cell.lr}, lr=[1, 2], max_norm=[1, 9], world_size=[1, 2])
    assert [(text.split()[0], cells) for text, cells in findings.remarks(results)] == [("max_norm", 8)]


def test_a_ready_experiment_leaves_out_nothing_that_was_typed(tmp_path):
    def cells(**keys):
        return sweep(tmp_path / str(len(keys)), lambda cell: None, experiment="slower_with_accumulation", **keys).cells

    assert not [cell for cell in cells() if (cell.config.clip, cell.config.accum_steps) == ("none", 4)]
    assert [cell.config.accum_steps for cell in cells(clip="none", loss_norm="count")] == [1, 4, 16]
