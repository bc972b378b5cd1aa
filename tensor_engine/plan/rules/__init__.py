"""Rules: each is a function from the roots of a logical plan to those of a better one with the same results."""
