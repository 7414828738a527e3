"""Compiled graphs as data: their keys, their entries in the store, and why one is missed."""
