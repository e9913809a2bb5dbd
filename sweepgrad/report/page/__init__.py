"""report.html. The Python here prepares the data, and the JavaScript draws it."""
