"""The file formats, with a module for each. `registry` lists the formats that `te.read` and `te.write` know."""
