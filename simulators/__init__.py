"""Runs the shipped protocol code on virtual time, from one seed."""
