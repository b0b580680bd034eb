"""Our own suite: one KernelBench-style file an op, with a table of its three sizes."""
