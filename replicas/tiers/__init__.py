"""The caches below a launched engine's GPUs: sizing them, naming them and clearing up."""
