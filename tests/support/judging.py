from sweepgrad.results import Results
from sweepgrad.store import Store


def judged(folder):
    return Results(Store(folder)).document()["cells"]
