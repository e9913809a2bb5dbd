"""Plans a sweep, submits it and follows it. A library: it prints nothing, reads no argv and sets no signal handler."""
