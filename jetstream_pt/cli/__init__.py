"""The `jpt` command: the only reader of flags."""
