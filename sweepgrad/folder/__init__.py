"""A sweep's folder: its paths, and how each file in it is written and read. docs/folder.md gives the format."""
