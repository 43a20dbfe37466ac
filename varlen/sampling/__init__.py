"""Planning epochs over arrays of lengths. Nothing here opens a file or starts a process."""
