"""The search: its graph, state, options, budget and result, and the agents that are its nodes."""
