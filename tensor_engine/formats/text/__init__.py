"""What the text formats share: lines from bytes, the layout of a table, numbers from lines, and writing."""
