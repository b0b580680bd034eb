"""Records a whole program's kernels, judges variants of them alone, and runs the program with the winners in place.

Importing this does not import torch: a program must be the first to do that, since it may set variables beforehand.
"""
