"""Dynamo's output for a Python frame, as data, and the checks that let another process use it."""
