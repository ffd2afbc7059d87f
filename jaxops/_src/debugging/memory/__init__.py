"""`find_memory`, which compiles a step and reads where its memory goes.

`lowering`  Traces and compiles the user's call, with its donation and its shardings.
`hlo`       Reads the compiled program, and finds the instruction that makes each array.
`buffers`   Reads where each array lies, and when it is alive.
`cures`     Asks `chunk` what it would do, and what it did.
`search`    Adds the arrays up by line.
`report`    What the user gets.
"""
