"""The network as one run sees it: what reads goes through, and what would change something is held back."""
