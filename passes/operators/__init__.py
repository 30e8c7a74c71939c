"""Passes that express an operator with other operators, where the target's kernel is missing, limited or wrong.

Each module covers one operator or one family. Rewrites that apply across operators have their own packages, such as
`precision` for element types, `limits` for numeric limits and `empty` for empty tensors.
"""
