"""The external sort: unsorted blocks in, one scan of distinct keys out."""
