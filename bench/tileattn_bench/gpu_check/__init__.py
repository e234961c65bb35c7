"""scripts/gpu-check: everything that needs a card, within a budget."""
