"""What a pack holds and how two differ, for people. Nothing from a pack is run, and torch is not imported."""
