"""Whole builds, the gate that checks them, and forecasts for the rest of a fleet."""
