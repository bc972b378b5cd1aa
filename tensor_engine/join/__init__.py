"""One task's share of a join: turning points into requests to chunks, and answering those requests."""
