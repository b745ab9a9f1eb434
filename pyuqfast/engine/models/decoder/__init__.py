"""Our own forward pass for the common families: one spec, and one loop for each kind of device."""
