"""What a script's ranks note while it runs: the numbers that it logs, and a few figures of its updates."""
