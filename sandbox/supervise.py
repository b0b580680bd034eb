"""The first process of a container. It ends, and takes all others along, when the worker or the host is gone."""

import os
import select
import socket
import sys

from hotloop.sandbox import linux, wire
from hotloop.sandbox.serve import serve


def main(address: str) -> int:
    lifeline = socket.socket(socket.AF_UNIX)
    lifeline.connect(address)
    order, (channel, output) = wire.receive(lifeline)
    worker = os.fork()
    if worker == 0:
        lifeline.close()
        serve(socket.socket(fileno=channel), output, order["entry"], order["device"], order["preload"])
    linux.refuse_debuggers()
    os.close(channel)
    while not select.select([lifeline], [], [], 0.05)[0]:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == worker:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
