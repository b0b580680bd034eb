"""What applies a strategy. These files are copied into each exported module, so they import only each other."""
