"""From the collectives that each rank called to proof that they do not match. docs/hangs.md has the method."""
