"""Our suite of workloads, as model code writes them: mostly in bfloat16, with a table of sizes in each file."""
