"""What each cache format costs a real model."""
