"""How a value is described, how a key is made of named parts, and how two keys differ. No torch."""
