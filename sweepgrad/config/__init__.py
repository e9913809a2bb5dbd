"""The edge: from a command line and YAML, through Hydra, to validated cells."""
