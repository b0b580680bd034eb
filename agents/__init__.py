"""The graph of planner, writer, critic and verifier."""
