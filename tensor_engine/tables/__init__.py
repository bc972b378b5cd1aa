"""Rows as Arrow record batches: making them, keeping them between tasks, and writing them as Parquet.

The modules load pyarrow, which is slow, so each is imported where it is first needed.
"""
