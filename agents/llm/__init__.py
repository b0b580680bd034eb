"""Language models: the client, the sources of replies, the prompts, and the roles that a model can take."""
