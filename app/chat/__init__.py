"""The chat that `hotloop` opens when it has no arguments."""
