"""The files as one run sees them: the user's, under the run's own changes."""
