"""A loopback proxy in front of the tests' S3 server, which delays, refuses or cuts requests."""

import asyncio
import re
import threading
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

BUSY, CUT_REQUEST, CUT_ANSWER = "503", "cut before the request", "cut during the answer"

_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


class Request(NamedTuple):
    method: str
    path: str
    body: bytes


def error_answer(status, body=_SLOW_DOWN):
    return b"HTTP/1.1 %d Error\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


class Proxy:
    """`judge(request)` returns a fault, the bytes of an answer, or None to let the request by."""

    def __init__(self, upstream, delay):
        self.upstream, self.delay = urlsplit(upstream), delay
        self.judge = lambda request: None

    async def serve(self, client, to_client):
        server, to_server = await asyncio.open_connection(
            self.upstream.hostname, self.upstream.port
        )
        cut = asyncio.Event()
        answers = asyncio.create_task(self._relay(server, to_client, cut))
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                head = await client.readuntil(b"\r\n\r\n")
                head, expects = re.subn(rb"(?i)expect: 100-continue\r\n", b"", head)
                to_client.write(b"HTTP/1.1 100 Continue\r\n\r\n" * expects)
                length = re.search(rb"(?i)\r\ncontent-length: (\d+)", head)
                body = await client.readexactly(int(length[1]) if length else 0)
                await asyncio.sleep(self.delay)
                verdict = self.judge(Request(*head.decode().split()[:2], body))
                if verdict == CUT_REQUEST:
                    break
                if verdict == BUSY or isinstance(verdict, bytes):
                    answer = error_answer(503) if verdict == BUSY else verdict
                    headers = answer[: answer.index(b"\r\n\r\n") + 4]
                    to_client.write(headers if head.startswith(b"HEAD") else answer)
                    continue
                if verdict == CUT_ANSWER:
                    cut.set()
                to_server.write(head + body)
        answers.cancel()
        to_server.close()
        to_client.close()

    async def _relay(self, server, to_client, cut):
        with suppress(ConnectionError):
            while data := await server.read(1 << 20):
                to_client.write(data[: len(data) // 2] if cut.is_set() else data)
                await to_client.drain()
                if cut.is_set():
                    break
        to_client.close()


@contextmanager
def proxy_to(upstream, delay=0.0):
    """Yield a running Proxy. Its `endpoint` is on loopback."""
    proxy, ready = Proxy(upstream, delay), threading.Event()
    loop, stop = None, asyncio.Event()

    async def main():
        nonlocal loop
        loop, server = (
            asyncio.get_running_loop(),
            await asyncio.start_server(proxy.serve, "127.0.0.1"),
        )
        proxy.endpoint = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        ready.set()
        await stop.wait()
        server.close()

    thread = threading.Thread(target=asyncio.run, args=(main(),), daemon=True)
    thread.start()
    ready.wait()
    try:
        yield proxy
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
