"""`eagle3pipe record`: a proxy that writes a server's traffic down. It imports no torch."""
