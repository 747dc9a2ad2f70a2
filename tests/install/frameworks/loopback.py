"""Imported first by each script, so that a framework which tries to reach another host fails."""

import sys


def _refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        raise PermissionError(f"these scripts stay on loopback, and {host!r} is not")


sys.addaudithook(_refuse_other_hosts)
