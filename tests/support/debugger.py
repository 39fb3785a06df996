"""A client of the Debug Adapter Protocol that follows child processes, as an editor's does."""

import contextlib
import json
import socket
import threading

from tests.support import DEADLINE, until


class Debugger:
    """Attaches to debugpy on loopback, and notes the value of an expression at each hit of one breakpoint."""

    def __init__(self, path, line, expression):
        self._breakpoint = {"source": {"path": str(path)}, "breakpoints": [{"line": line}]}
        self._expression = expression
        self._sessions = []
        self.hits = []

    @property
    def sessions(self):
        return len(self._sessions)

    def attach(self, endpoints):
        """Attaches once debugpy has written the file that DEBUGPY_ADAPTER_ENDPOINTS names.

        Its port opens earlier, but a client that comes at that moment is the last one that it accepts.
        """
        until(lambda: endpoints.exists() and endpoints.read_text().endswith("\n"), "debugpy to listen")
        self._connect(json.loads(endpoints.read_text())["client"]["port"], {"justMyCode": True})

    def _connect(self, port, arguments):
        connection = socket.create_connection(("127.0.0.1", port), DEADLINE)
        thread = threading.Thread(target=self._talk, args=[connection, port, arguments])
        self._sessions.append((connection, thread))
        thread.start()

    def close(self):
        for connection, thread in self._sessions:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join()
            connection.close()

    def _talk(self, connection, port, arguments):
        sent = 0

        def ask(command, **arguments):
            nonlocal sent
            sent += 1
            body = json.dumps({"seq": sent, "type": "request", "command": command, "arguments": arguments})
            connection.sendall(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())

        with contextlib.suppress(OSError), connection.makefile("rb") as stream:
            ask(
                "initialize", adapterID="debugpy", pathFormat="path", linesStartAt1=True, columnsStartAt1=True
            )
            while header := stream.readline():
                stream.readline()
                message = json.loads(stream.read(int(header.split()[1])))
                body = message.get("body", {})
                match message.get("event") or message.get("command"):
                    case "initialize":
                        ask("attach", **arguments)
                    case "initialized":
                        ask("setBreakpoints", **self._breakpoint)
                    case "setBreakpoints":
                        ask("configurationDone")
                    case "debugpyAttach":
                        self._connect(port, body)
                    case "stopped":
                        thread = body["threadId"]
                        ask("stackTrace", threadId=thread)
                    case "stackTrace":
                        ask("evaluate", expression=self._expression, frameId=body["stackFrames"][0]["id"])
                    case "evaluate":
                        self.hits.append(body["result"])
                        ask("continue", threadId=thread)
                    case "terminated":
                        ask("disconnect")
