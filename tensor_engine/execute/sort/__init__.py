"""The external sort, which turns unsorted blocks into one scan of distinct keys."""
