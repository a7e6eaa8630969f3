"""Advantages and losses, as pure functions. Only `losses` needs torch."""
