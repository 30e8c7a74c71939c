"""Where the WebGPU provider has a kernel, yet refuses a node or computes it wrongly."""
