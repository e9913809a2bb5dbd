"""From the collectives that each rank called to proof that they do not match. docs/audit.md has the method."""
