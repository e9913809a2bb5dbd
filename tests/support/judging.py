from sweepgrad.folder.reader import Results
from sweepgrad.folder.store import Store


def judged(folder):
    return Results(Store(folder)).document()["cells"]
