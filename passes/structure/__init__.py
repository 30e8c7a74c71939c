"""Passes that make a model valid and loadable.

They repair the header, names, wiring, storage, declared types and shapes, and mismatched operands, and replace
operators that need a vendor's library. A repair belongs here if the fault lies in the model's structure, and not in a
kernel. Most are whole-model passes, and run in the order of `passes.STAGES`.
"""
