"""The one comparison, on made-up sketches: a gap counts if it repeats, and never by chance."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepgrad.diagnosis.evidence.compare import Tensors, compare, look_again

WIDTH, UPDATES = 19, 20
SEEDS = st.integers(0, 2**32 - 1)


def outcomes(seed, elements=WIDTH, fault=0.0, noise=0.0, faulty=range(UPDATES), noisy=range(UPDATES)):
    """A large tensor that is right, and a small one with a steady `fault` and fresh `noise` in each look."""
    generator, tensors = np.random.default_rng(seed), Tensors(["large", "small"], [1000, elements], WIDTH)

    def small():
        return np.concatenate([np.zeros(WIDTH), generator.normal(size=elements), np.zeros(WIDTH - elements)])

    looks = ([], [])
    for step in range(UPDATES):
        expected = small() + np.concatenate([100 * generator.normal(size=WIDTH), np.zeros(WIDTH)])
        gap = small() * fault * (step in faulty)
        for look in looks:
            got = expected + gap + small() * noise * (step in noisy)
            look.append(compare(step, got, expected, tensors, 1e-4, least_size=1.0))
    return [found.outcome for found in look_again(looks[0], {found.step: found for found in looks[1]})]


@given(SEEDS, st.sampled_from([1, 2, 5, WIDTH]), st.sampled_from([0.0, 1e-3, 1e-2, 1.0]), st.integers(1, UPDATES))
def test_noise_never_differs(seed, elements, noise, updates):
    assert "differs" not in outcomes(seed, elements, noise=noise, noisy=range(updates))


@given(SEEDS)
def test_a_small_fault_in_one_update_of_a_small_tensor_differs_there_alone(seed):
    found = outcomes(seed, fault=2e-3, noise=1e-5, faulty=[7])
    assert found == ["agrees"] * 7 + ["differs"] + ["agrees"] * 12


@given(SEEDS)
def test_a_fault_in_a_single_number_differs_if_it_keeps_coming(seed):
    assert "differs" in outcomes(seed, elements=1, fault=1e-1, noise=1e-6)


@given(SEEDS)
def test_noise_that_could_hide_any_fault_does_not_agree(seed):
    assert set(outcomes(seed, noise=0.5)) == {"blind"}


def test_a_gap_stays_open_without_a_second_look():
    tensors, expected = Tensors(["weight"], [WIDTH], WIDTH), np.arange(1.0, WIDTH + 1)
    (found,) = look_again([compare(1, expected + 0.1, expected, tensors, 1e-4)], {})
    assert found.outcome == "open" and not found.is_a_multiple
    assert compare(1, 3 * expected, expected, tensors, 1e-4).factor == pytest.approx(3)


def test_what_is_not_finite_differs_unless_the_reference_has_it_too():
    tensors, right = Tensors(["weight"], [WIDTH], WIDTH), np.ones(WIDTH)
    wrong = right * np.nan
    assert compare(1, wrong, right, tensors, 1e-4, least_size=tensors.lengths(wrong)).outcome == "differs"
    assert compare(1, wrong, wrong, tensors, 1e-4, least_size=tensors.lengths(wrong)).outcome == "agrees"
