"""Models. A family reads config.json into a description made of parts, and all else derives from that."""
