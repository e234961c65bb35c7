"""scripts/gpu-check: everything that needs a card, in stages."""
