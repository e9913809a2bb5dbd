"""Find passwords and tokens in commands, variables and files, and hide them."""
