"""Says what a training run will need of the GPU's and the host's memory, with no GPU and no weights."""
