"""Optimisation as a game: a position is a program, an action is a legal move, and the reward is measured speed."""
