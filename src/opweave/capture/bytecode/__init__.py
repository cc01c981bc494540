"""An interpreter of CPython's bytecode. What its instructions do to values is left to a machine."""
