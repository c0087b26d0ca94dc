"""`upgrade` and `reboot`: maintenance of one batch of nodes after another, around the jobs."""
