"""What one task does in a join: it turns points into requests to chunks, and answers those."""
