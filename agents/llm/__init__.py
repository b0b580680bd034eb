"""Language models: the client, the sources of replies, the prompts, and a model as the critic."""
