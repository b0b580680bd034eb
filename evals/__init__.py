"""Batch runs, scores, and the benchmarks behind every published figure."""
