"""Seeded damage to the bytes of a file."""

import numpy as np


def mutations(data, seed, count):
    """Copies with a bit flipped, a field made extreme, a stretch removed or inserted, or the end cut off."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        changed = bytearray(data)
        at = int(random.integers(min(len(data), random.choice([80, 700, len(data)]))))
        match random.integers(5):
            case 0:
                changed[at] ^= 1 << random.integers(8)
            case 1:
                changed[at : at + 4] = [b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4)][random.integers(3)]
            case 2:
                del changed[at : at + random.integers(1, 9)]
            case 3:
                changed[at:at] = random.bytes(random.integers(1, 9))
            case 4:
                del changed[at:]
        if changed != data:
            yield bytes(changed)
