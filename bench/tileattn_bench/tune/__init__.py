"""`tileattn tune`: times tile configs on this GPU and keeps the winners."""
