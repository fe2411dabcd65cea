"""What the gateway records of requests: the token log and the usage file."""
