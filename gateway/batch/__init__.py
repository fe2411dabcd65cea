"""Batches, offline or through the Batch API: a file of requests in, a file of results out."""
