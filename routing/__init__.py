"""From a request to a replica. Nothing here opens a socket or reads a clock."""
