"""The `tileattn` command."""
