"""The nodes of logical plans. They are immutable, and only describe."""
