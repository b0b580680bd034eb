"""One typer function a file. Each imports torch and the rest inside the function, so that --help is instant."""
