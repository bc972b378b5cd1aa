"""Reading dense sources at points, each touched chunk once."""
