"""A run that was resumed from a checkpoint, beside the one that went on."""

from sweepgrad.diagnosis.evidence.resume.runs import Resume

__all__ = ["Resume"]
