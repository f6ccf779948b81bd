"""The entry points for a request, shared by the CLI, the jobs service and its workers.

`validation` has no import path to torch, so a server can use it. This module therefore does not
re-export `execution`.
"""
