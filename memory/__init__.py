"""What hotloop remembers: kernels, measurements and the events of a run."""
