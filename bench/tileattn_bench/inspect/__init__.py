"""`tileattn inspect`: what a kernel costs on a named architecture, with no GPU."""
