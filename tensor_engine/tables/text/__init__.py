"""Tables in text: finding their layout, splitting their lines into cells, and giving the cells types."""
