"""Every byte from the network, and every byte out of an archive, passes through here."""
