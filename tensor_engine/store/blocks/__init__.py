"""Checksummed block lists on zarr: writing them, and scanning a key range of one or several."""
