"""Compiling for size: weights stay as they are stored, and images pass through rings of rows.

Convolutions, fully connected layers and pools have kernels of their own here, for fixed shapes.
All other operators use the backend's usual ones.
"""
