"""The commit of a block to several targets, and recovery after a crash."""
