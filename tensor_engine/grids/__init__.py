"""Gridded data: its coordinates, matching them to a table's columns, and finding points on them."""
