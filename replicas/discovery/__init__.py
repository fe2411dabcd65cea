"""Finding the replicas that someone else runs, as they come and go."""
