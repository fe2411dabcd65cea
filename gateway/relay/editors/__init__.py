"""One editor for each API: it reads a reply as it passes, and undoes what the gateway added."""
