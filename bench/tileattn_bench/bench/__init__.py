"""`tileattn bench`."""
