"""The PyTorch modules of the architectures, with one file for each family.

Module attribute names are keys in stored weights and traces, and must not change.
"""
