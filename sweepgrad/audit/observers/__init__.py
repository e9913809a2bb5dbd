"""Each module watches one thing that a script does, and changes no number. `Watcher.__init__` installs them."""
