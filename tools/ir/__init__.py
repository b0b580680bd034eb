"""Loops over scalar statements: the types, their printed form, and what they mean."""
