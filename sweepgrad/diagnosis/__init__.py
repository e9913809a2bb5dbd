"""From ledgers to a verdict and its causes. Nothing here sees a cell's settings or imports torch."""
