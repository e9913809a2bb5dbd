"""No module imports itself by way of others. `lint-imports` orders the packages, and does not look inside them."""

import grimp
import pytest

import sweepgrad


def test_no_module_lies_on_a_circle_of_imports():
    """Imports inside functions and under TYPE_CHECKING count."""
    graph = grimp.build_graph("sweepgrad", cache_dir=None)
    reached = {module: graph.find_upstream_modules(module) for module in graph.modules}
    on_a_circle = sorted(module for module in reached if any(module in reached[other] for other in reached[module]))
    assert on_a_circle == []


@pytest.mark.parametrize("name", sweepgrad.__all__)
def test_each_public_name_can_be_imported(name):
    assert getattr(sweepgrad, name)
