"""`hf:NAME_OR_FOLDER`: a transformers model, with example inputs that are made from its signature and its config."""

PREFIX = "hf:"
