"""Argument parsing: one module for each command or command group."""
