"""Run a script past a checkpoint, and again from that checkpoint. docs/resume.md has the method."""
