"""Finds out what a runtime takes and gets right, by trying each distinct form of node in it alone."""
