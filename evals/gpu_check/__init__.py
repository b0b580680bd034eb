"""The short check that needs a GPU: `make gpu-check`."""
