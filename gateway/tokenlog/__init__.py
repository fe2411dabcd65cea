"""The token log: its records, its writer and the tools that read it."""
