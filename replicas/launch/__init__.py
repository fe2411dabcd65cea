"""The engines that the gateway runs itself: their commands, processes, GPUs and adoption."""
