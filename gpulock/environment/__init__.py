"""One virtualenv: creating it, putting wheels in and taking them out, all or nothing, and running in it."""
