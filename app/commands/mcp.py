"""hotloop mcp"""

from importlib.util import find_spec
from typing import Any

from hotloop import flags
from hotloop.display import terminal


@flags.settings(
    "device", "effort", "precision", "frozen_weights", "cuda_graphs", *flags.TRAINING, "sandbox", "memory", "seed"
)
def mcp(**settings: Any) -> None:
    """Serve the compiler and the judge to your coding agent, by MCP over stdio."""
    if find_spec("mcp") is None:
        terminal.fail("the MCP server needs one more package: pip install 'mcp>=2.4,<3'")
    with terminal.working():
        from hotloop.mcp.server import serve

        options = flags.options(**settings)
    serve(options)
