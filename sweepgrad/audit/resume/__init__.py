"""Run a script past a checkpoint, and again from that checkpoint. docs/ports-and-resumes.md has the method."""
