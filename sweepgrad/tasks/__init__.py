"""The built-in tasks, written against the public Task like a user's."""
