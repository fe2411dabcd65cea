"""The relay holds client connections and carries each request to a replica and back."""
