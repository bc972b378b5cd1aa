"""The nodes of logical plans. A node is immutable, and describes a result without computing it."""
