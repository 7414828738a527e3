"""What one job's processes share: its counts, its misses and one build queue a node."""
