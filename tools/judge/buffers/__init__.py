"""The tensors that the judge owns and its workers map."""
