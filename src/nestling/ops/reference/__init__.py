"""Token loops that read like the equations: the oracle for every other back end."""
