"""The blocks of models that people train, apart from attention."""
