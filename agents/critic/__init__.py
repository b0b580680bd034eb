"""Forecasts of a candidate's speed: the bins, two forecasters, their scores, and their training."""
