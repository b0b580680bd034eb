"""Decoding with transformers' `generate`. Importing these modules imports transformers."""
