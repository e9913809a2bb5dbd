"""What any rank needs from torch: a process group, seeds, batches of tensors, and a way to undo a forward."""
