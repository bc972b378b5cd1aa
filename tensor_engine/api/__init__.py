"""This package holds the public functions, which turn paths and arguments into the objects of the lower layers."""
