"""The processes in which references and candidates run, and the judge's end of them."""
