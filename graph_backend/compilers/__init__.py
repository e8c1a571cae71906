"""Compilers turn pieces of a graph into files, and those files back into functions."""
