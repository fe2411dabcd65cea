"""An engine that computes nothing, so that only the router is measured."""
