"""Where and how tensors are computed: device, precision, memory, ranks, seeds, the optimiser."""
