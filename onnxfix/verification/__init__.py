"""Runs a result against its original, and says exactly what that showed."""
