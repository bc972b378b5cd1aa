"""Writes checksummed block lists, and scans a key range of one or several of them."""
