"""The commands, as typer functions. Each imports torch and the rest inside itself, so that --help is instant."""
