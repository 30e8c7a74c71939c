"""What keeps a run from staying on the GPU, though every node has a kernel there."""
