"""Scripts whose examples or printed numbers are hard to follow."""

from test_audit import audit, outcome

COMMAND = "other_batches.py {} {{micro_batch}} {{accum_steps}}"
EQUIVALENT, INCONCLUSIVE = ("equivalent", []), ("inconclusive", [])


def outcomes(folder, ways, *overrides):
    cells = audit(folder, {way: COMMAND.format(way) for way in ways}, *overrides)
    return {way: outcome(cell) for way, cell in cells.items()}


def test_examples_are_followed_or_the_verdict_says_that_they_were_not(tmp_path):
    answers = {
        "objects": EQUIVALENT,
        "objects+unsharded": ("differs", ["duplicated_samples"]),
        "backward_inside": EQUIVALENT,
        "backward_inside+unsharded": ("differs", ["duplicated_samples"]),
        "joined": EQUIVALENT,
        "time_first": EQUIVALENT,
        "drop_last": EQUIVALENT,
        "mixup": EQUIVALENT,
        "mixup+undivided": ("differs", ["gradient_scale"]),
        "randint+penalty": EQUIVALENT,
        "randint+balanced": INCONCLUSIVE,
        "standardised": INCONCLUSIVE,
        "join": INCONCLUSIVE,
    }
    assert outcomes(tmp_path, answers) == answers


def test_rounding_and_chance_in_a_watched_number_are_no_mismatch(tmp_path):
    answers = {"bf16": EQUIVALENT, "random_evaluation": EQUIVALENT}
    assert outcomes(tmp_path, answers, "watch=score") == answers
