"""Where Python packages come from: the settings that name indexes, and the one client that reads them."""
