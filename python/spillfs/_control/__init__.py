"""Finding a file's mount, and the session with its daemon."""
