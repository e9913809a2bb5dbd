"""The small parts that verdicts rest on."""

import math
import random
import types
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sweepgrad import ledger
from sweepgrad.audit.observers import printing
from sweepgrad.audit.observers.loaders import row_hashes
from sweepgrad.audit.replay.tape import pack
from sweepgrad.measure.patching import user_site
from sweepgrad.measure.sketch import EACH, ROWS, Sketcher, sketch_of
from sweepgrad.runtime import generators
from sweepgrad.runtime.numerics import without_tf32
from sweepgrad.runtime.randomness import FrozenRandomness

shapes = st.lists(st.lists(st.integers(1, 400), max_size=2), min_size=1, max_size=4)


@given(shapes, st.floats(-8, 8))
def test_a_sketch_is_linear_and_the_same_everywhere(shapes, factor):
    torch.manual_seed(0)
    first, second = ([torch.randn(shape, dtype=torch.float64) for shape in shapes] for _ in range(2))
    state = torch.get_rng_state()
    combined = Sketcher.of(first)([a + factor * b for a, b in zip(first, second, strict=True)])
    assert torch.equal(state, torch.get_rng_state())
    with FrozenRandomness():
        other = Sketcher.of(second)
    np.testing.assert_allclose(combined, other(first) + factor * other(second), atol=1e-9)


def test_a_sketch_of_a_large_gradient_keeps_its_length_and_sees_a_small_tensor():
    torch.manual_seed(0)
    tensors = [torch.randn(2000, 1000), torch.randn(3)]
    sketcher = Sketcher.of(tensors)
    assert np.linalg.norm(sketcher(tensors)) == pytest.approx(math.sqrt(2e6), rel=0.3)
    assert np.linalg.norm(sketcher([None, tensors[1]])) == pytest.approx(float(tensors[1].norm()))


@given(st.floats(), st.text(), st.lists(st.floats(), max_size=4))
def test_a_ledger_entry_survives_its_file(number, text, numbers):
    entry = ledger.Fact(text, {text: [number, ledger.Gap(number, 1.0, text)], "$": np.array(numbers)})
    line = ledger.encode(entry)
    assert "\n" not in line and repr(ledger.decode(line)) == repr(entry)


def test_randomness_held_still_treats_every_row_alike():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5, batch_first=True).double()
    rows = torch.randn(6, 3, 8, dtype=torch.float64)

    def noisy(x):
        return layer(x + torch.randn_like(x)) * torch.rand(len(x), 1, 1)

    with FrozenRandomness():
        torch.testing.assert_close(noisy(rows), torch.cat([noisy(rows[:2]), noisy(rows[2:])]))
    assert layer.training and not torch.allclose(noisy(rows), noisy(rows))


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("Epoch 3, ACCURACY: 91.25%", [(91.25, 0.01)]),
        ("accuracy=1 loss=2", [(1, 1)]),
        ("{'loss': 0.3, 'accuracy': '0.5'}", [(0.5, 0.1)]),
        ('{"accuracy": 2.5e-3}', [(0.0025, 0.0001)]),
        ("accuracy = tensor(.75)", [(0.75, 0.01)]),
        ("\x1b[1maccuracy\x1b[0m: -3.0, val accuracy: np.float64(4.0)", [(-3, 0.1), (4, 0.1)]),
        ("train_accuracy: 1, accuracy_top5: 2, accuracy is 3", []),
    ],
)
def test_the_watched_number_is_found(line, found):
    assert list(printing.numbers("accuracy", line)) == found


def test_a_sketch_of_one_tensor_feels_every_element():
    tensor = torch.zeros(3 * EACH * ROWS + 5)
    for place in (0, EACH * ROWS, len(tensor) - 1):
        tensor[place] = 2.0
        assert math.hypot(*sketch_of(tensor)) == 2.0
        tensor[place] = 0.0


def test_tf32_is_off_inside_a_probe_and_as_it_was_afterwards():
    def settings():
        backends = torch.backends
        return backends.cudnn.allow_tf32, backends.cudnn.conv.fp32_precision, torch.get_float32_matmul_precision()

    torch.set_float32_matmul_precision("high")
    try:
        with without_tf32():
            assert settings() == (False, "ieee", "highest")
            torch.set_float32_matmul_precision("medium")
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
            torch.backends.cudnn.conv.fp32_precision = torch.backends.fp32_precision = "tf32"
            with torch.backends.cudnn.flags(enabled=False):
                assert settings() == (False, "ieee", "highest")
        assert settings() == (True, "tf32", "high")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gpus_dropout_is_held_as_a_cpus_is_forward_and_backward(create_graph):
    x = torch.randn(5, requires_grad=True)
    with FrozenRandomness() as frozen:
        for y in (torch.nn.functional.dropout(x, 0.3), torch.native_dropout(x, 0.3, True)[0]):
            torch.testing.assert_close(
                (y, *torch.autograd.grad(y.square().sum(), x, create_graph=create_graph)), (x, 2 * x)
            )
        assert not torch.native_dropout(x, 1.0, True)[0].any() and not frozen.escaped


def test_preparing_cudnns_dropout_is_no_draw():
    with torch.library._scoped_library("aten", "IMPL") as kernels:
        kernels.impl("_cudnn_init_dropout_state", lambda *_, **__: torch.zeros(1, dtype=torch.uint8), "CPU")
        with FrozenRandomness() as frozen:
            torch._cudnn_init_dropout_state(0.5, True, 1, dtype=torch.uint8, device="cpu")
    assert not frozen.escaped


def test_generators_are_found_in_attributes_and_closures_and_seeded_alike():
    own = [torch.Generator(), np.random.default_rng(), np.random.RandomState(), random.Random()]
    hidden = own[3]
    holder = types.SimpleNamespace(a=own[0], b={"deep": [own[1], own[2]]}, draw=lambda: hidden.random())
    assert {id(found) for found in generators.held_by(holder)} == set(map(id, own))
    for generator in own:
        unseeded = generators.digest(generator)
        generators.seed(generator, 5)
        first = generators.digest(generator)
        generators.seed(generator, 6)
        generators.seed(generator, 5)
        assert generators.digest(generator) == first != unseeded


def test_measuring_leaves_a_storage_free_to_be_resized():
    for dtype in (torch.float32, torch.float64):
        tensor = torch.ones(4, 4, dtype=dtype)
        sketch_of(tensor), pack(tensor), row_hashes(tensor)
        assert tensor.untyped_storage().resizable()


@pytest.mark.parametrize(
    ("line", "site"), [("sys.exit(main())", "trainer/run.py:2"), ("done = main(1)", "user.py:1 > trainer/run.py:2")]
)
def test_a_line_that_only_starts_a_library_is_not_the_one_to_change(line, site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = []
    names = {"note": lambda: found.append(user_site()), "sys": SimpleNamespace(exit=print)}
    names["note"].__code__ = names["note"].__code__.replace(co_filename="<torch>")
    exec(compile("def main(*_):\n    note()", "/site-packages/trainer/run.py", "exec"), names)
    (tmp_path / "user.py").write_text(line)
    exec(compile(line, str(tmp_path / "user.py"), "exec"), names)
    assert found == [site]
