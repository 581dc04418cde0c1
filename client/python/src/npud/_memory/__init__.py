"""Device memory: buffers, mappings and publications."""
