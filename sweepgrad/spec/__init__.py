"""What the user asked for: the keys and their values, a cell, and the code that it runs."""
