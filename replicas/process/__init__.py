"""The processes of launched engines: their command lines, GPUs, output and keepers."""
