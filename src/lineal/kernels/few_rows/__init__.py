"""The matmul for few rows on Hopper, whose only task is to keep the memory bus full.

A program takes a few rows of the weight, and its warps share out K. Each loads its part straight
into registers and widens it for the 16-bit instruction, so every format takes the same path and
the sums are fp32 throughout.
"""
