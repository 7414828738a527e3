"""Inference servers. All that is known of one stays in its own module, and is probed for."""
