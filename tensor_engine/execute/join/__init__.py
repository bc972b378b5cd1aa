"""Reading dense sources at points, so that each touched chunk is read once."""
