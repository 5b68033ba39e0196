"""Three teachers behind one interface: a local model, a server, and the student itself."""
