"""The one folder that is put on a rehearsed Python's path."""
