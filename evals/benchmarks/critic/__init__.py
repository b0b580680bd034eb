"""The benchmarks behind docs/critic.md."""
