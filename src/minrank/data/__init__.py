"""Reads users' files into arrays, splits them and standardises them."""
