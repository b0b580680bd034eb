"""The search: its graph, state, options, budget and result, and the agents that are its nodes."""

from hotloop.old_names import forward

__getattr__ = forward(__name__)
