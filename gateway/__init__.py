"""HTTP in and out, and the wiring of the other packages."""
