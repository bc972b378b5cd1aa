"""The code that the text formats share, for turning parsed lines into entries and for writing entries as lines."""
