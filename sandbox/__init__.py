"""Runs an entry point in a confined process."""

from hotloop.sandbox.choose import choose_runner
from hotloop.sandbox.environment import cache_environment, home
from hotloop.sandbox.pool import Pool, Worker
from hotloop.sandbox.runner import Limits, Runner, SandboxError, WorkerFault

__all__ = [
    "Limits",
    "Pool",
    "Runner",
    "SandboxError",
    "Worker",
    "WorkerFault",
    "cache_environment",
    "choose_runner",
    "home",
]
