"""A node's part in `upgrade` and `reboot`."""
