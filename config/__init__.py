"""Typed settings and the loader that reads them from YAML."""
