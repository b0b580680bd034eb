"""NVIDIA's driver, profiler and sanitizer."""
