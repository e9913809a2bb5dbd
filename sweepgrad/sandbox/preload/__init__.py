"""Import a script's heavy libraries once, in the process from which its ranks are forked.

`order.py` reads from the script what to import. `recording.py` imports it, and notes all that the import asked of its
surroundings. In each rank, `checking.py` asks the same again when the script imports the library, and gives the run up
if an answer differs. `bindings.py` hands the libraries the functions that have been patched since.
"""
