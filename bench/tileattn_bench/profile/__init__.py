"""`tileattn profile`."""
