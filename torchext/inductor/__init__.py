"""The steps of Inductor and AOTAutograd, as functions that a look-up can call."""
