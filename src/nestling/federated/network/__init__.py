"""The federation between processes and machines, on Flower's SuperLink and SuperNodes."""
