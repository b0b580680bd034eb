"""Whether a kernel is faster: the baselines, the clock and the race."""
