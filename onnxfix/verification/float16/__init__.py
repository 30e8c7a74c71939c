"""Runs a model as a GPU would round it, with no GPU, and finds the tensors that float16 cannot hold."""
