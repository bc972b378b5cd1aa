"""From a logical node to physical operators. This is where strategies are chosen, by order and by size."""
