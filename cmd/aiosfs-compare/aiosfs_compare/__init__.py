"""Measures aiosfs beside kernel ext4 and fuse2fs."""
