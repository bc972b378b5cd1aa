"""Dense arrays and zarr groups that results are written to."""
