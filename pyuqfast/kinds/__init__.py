"""A folder for each kind of request. `base` says what a kind must have."""
