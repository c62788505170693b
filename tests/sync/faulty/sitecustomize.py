"""On PYTHONPATH, this makes the system misbehave for one process, at the calls that Python audits.

FAULT_REFUSE=os.link:EXDEV   every such call fails with that error
FAULT_AT=12:SIGKILL          the twelfth change to the disk gets this signal, or fails with an error such as ENOSPC
FAULT_AFTER=TEXT             FAULT_AT counts from the first change that holds this text in the log, as number 1
FAULT_LOG=FILE               each change to the disk, and each connection, is listed there
"""

import errno
import itertools
import os
import signal
import sys

_CHANGES = {"os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.link", "os.symlink", "os.chmod", "os.utime"}
_CHANGES |= {"subprocess.Popen", "socket.connect"}
_refused, _, _refusal = os.environ.pop("FAULT_REFUSE", "").partition(":")
_step, _, _fault = os.environ.pop("FAULT_AT", "0").partition(":")
_log = os.environ.pop("FAULT_LOG", None)
_log = _log and os.open(_log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
_awaited = [text for text in [os.environ.pop("FAULT_AFTER", "")] if text]
_steps = itertools.count(1)


def _fail(name):
    if name.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, name))
    else:
        raise OSError(getattr(errno, name), os.strerror(getattr(errno, name)))


def _hook(event, arguments):
    if event == _refused:
        _fail(_refusal)
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and arguments[0] != os.devnull
    if (writes or event in _CHANGES) and "__pycache__" not in str(arguments[0]):
        line = f"{event} {arguments[:2]!r}\n"
        if _log:
            os.write(_log, line.encode())
        if any(text in line for text in _awaited):
            _awaited.clear()
        if not _awaited and next(_steps) == int(_step):
            _fail(_fault)


if _refused or _fault or _log:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    sys.addaudithook(_hook)
