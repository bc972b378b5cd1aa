"""Lowering, which turns logical nodes into physical operators. Strategies are chosen here, by order and by size."""
