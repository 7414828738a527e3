"""What `torchext doctor` finds out and tests."""
