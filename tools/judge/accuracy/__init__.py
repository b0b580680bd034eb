"""Whether a result is right: the cases, the truth, and the rule that holds one against the other."""
