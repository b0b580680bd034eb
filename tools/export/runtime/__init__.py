"""What every exported kernel carries a copy of. It must pass KernelBench's checker, which bans some keywords."""
