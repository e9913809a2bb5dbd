"""`sweepgrad.Results` and `sweepgrad.Tuning`: the results as Python's users get them, able to show themselves."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING

from sweepgrad.analysis.reader import Reader
from sweepgrad.analysis.tuning import TuneResult, saved
from sweepgrad.errors import BadInput
from sweepgrad.folder.store import Store
from sweepgrad.report import notebook, text, tuning
from sweepgrad.results import SweepResult
from sweepgrad.spec import values

if TYPE_CHECKING:
    import pandas


class Results(SweepResult):
    """A sweep's cells in grid order, and the single-process runs that they were held against."""

    def assert_equivalent(self) -> None:
        """Raises AssertionError, with the findings, unless every cell that could run is equivalent.

        It also raises if no cell could run, or if a reference failed: then nothing was shown.
        """
        __tracebackhide__ = True  # pytest then points at the caller's line.
        verdicts = {cell.verdict for cell in self.cells}
        if verdicts - {"skipped"} != {"equivalent"} or any(cell.verdict == "failed" for cell in self.references):
            raise AssertionError(f"The sweep in {self.dir} is not equivalent to its reference.\n\n{self}")
        if all(cell.is_reference or cell.verdict == "skipped" for cell in self.cells):
            advice = (
                "Every cell that ran is its own reference, so no layout was compared. Set world_size or accum_steps."
            )
            warnings.warn(advice, stacklevel=2)

    def to_pandas(self) -> pandas.DataFrame:
        """`rows()` as a DataFrame."""
        try:
            import pandas
        except ImportError:
            raise ImportError("Results.to_pandas() needs pandas: pip install pandas") from None
        return pandas.DataFrame(self.rows())

    def __repr__(self) -> str:
        return text.plain(self)

    def _repr_html_(self) -> str:
        return notebook.render(self)


class Tuning(TuneResult):
    """The fastest layout that trains as one process does, and what became of the others."""

    @classmethod
    def load(cls, dir: str | os.PathLike[str]) -> Tuning:
        """From a search's folder. Raises ValueError if it holds no answer."""
        store = Store(values.path("dir", dir))
        if found := saved(store):
            return cls(**vars(found))
        raise BadInput(f"{store.path} holds no answer of `sweepgrad tune` for its present cells. Run the search in it.")

    @property
    def results(self) -> Results:
        """The sweep of the layouts that were verified. Raises ValueError if none got that far."""
        return read_results(Store(self.dir))

    def __repr__(self) -> str:
        return tuning.plain(self)


def read_results(store: Store) -> Results:
    return Results(**vars(Reader(store).results()))
