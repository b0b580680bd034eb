"""What serving a model takes: quantised weights, experts, caches and sampling."""
