"""hotloop mcp"""

from importlib.util import find_spec

from hotloop import flags
from hotloop.display import terminal


def mcp(
    device: flags.Device = None,
    effort: flags.Effort = None,
    precision: flags.Precision = None,
    frozen_weights: flags.FrozenWeights = None,
    cuda_graphs: flags.CudaGraphs = None,
    sandbox: flags.Sandbox = None,
    memory: flags.Memory = None,
    seed: flags.Seed = None,
) -> None:
    """Serve the compiler and the judge to your coding agent, by MCP over stdio."""
    given = dict(locals())
    if find_spec("mcp") is None:
        terminal.fail("the MCP server needs one more package: pip install 'mcp>=2.4,<3'")
    with terminal.working():
        from hotloop.mcp.server import serve
        from hotloop.settings import settings_among

        options = settings_among(given)
    serve(options)
