"""The CF conventions, which say what the numbers in a netCDF or zarr array mean."""
