"""Tensors whose unstored cells follow broadcast operands. "Backgrounds" in docs/architecture.md explains them."""
