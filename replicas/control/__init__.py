"""Steering all replicas of a model as one engine: pause, sleep, new weights, idling."""
