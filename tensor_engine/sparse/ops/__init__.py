"""Operations on nodes, a module per family. Each is made of the two primitives, sort and scan."""
