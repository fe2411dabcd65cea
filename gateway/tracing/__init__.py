"""OpenTelemetry spans. Only `spans` imports the library, and only if tracing is on."""
