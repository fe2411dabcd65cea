"""What a router costs in CPU, latency and memory, beside its peers."""
