"""Back ends. Each turns a program into the source of a Python module that needs nothing of ours."""
