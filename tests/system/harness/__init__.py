"""Drives the built programs from outside. The kernel's ext4 and e2fsck are the oracles."""
