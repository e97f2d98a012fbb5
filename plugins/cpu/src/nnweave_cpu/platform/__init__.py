"""All that differs between Linux, macOS and Windows in this backend.

`processor` finds the instruction set, `code_memory` makes code executable, `huge_pages` maps
large arrays, and `system_calls` writes the calls that generated code makes for threads and time.
"""
