"""What joins a relay to the core: the messages, their two transports, and life without one."""
