"""GPUs, drivers, toolkits and machines, and the question "can this run there?"."""
