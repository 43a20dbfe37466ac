"""Where blocks come from: a data set or a mix of them, and streams that are replicated or sharded.

A stream is cut into buffers, and each is a block. A *reader* is a process that iterates it: each worker, or the
loader's own process if it has none.
"""
