"""File formats, a module each. `registry` lists those of `te.read` and `te.write`."""
