"""As much of uvicorn as a build patches."""

import asyncio
import json
from types import SimpleNamespace


class Server:
    def __init__(self, answer, host):
        self.answer, self.config = answer, SimpleNamespace(host=host)

    async def startup(self, sockets=None):
        self.servers = [await asyncio.start_server(self._serve, sock=each) for each in sockets]

    async def _serve(self, reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        body = await reader.readexactly(int(head.partition("content-length: ")[2].partition("\r")[0] or 0))
        status, answer = self.answer(json.loads(body or "null"))
        writer.write(f"HTTP/1.1 {status} .\r\nConnection: close\r\n\r\n{json.dumps(answer)}".encode())
        writer.close()
