"""All that differs between Linux, macOS and Windows in this backend.

`processor` finds the instruction set, `code_memory` makes code executable, and `system_calls`
writes the calls that generated code makes for threads and time.
"""
