"""A stand-in server that streams at a known pace, so that a benchmark's figures can be checked. Prints its port."""

import asyncio
import json

FIRST_SECONDS, BETWEEN_SECONDS = 0.2, 0.0125  # 64 streams get 5,120 tokens a second


async def _answer(reader, writer):
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    body = json.loads(await reader.readexactly(int(head.split(b"content-length:")[1].split()[0])))
    loop = asyncio.get_running_loop()
    began = loop.time()

    def send(**fields):
        event = b"data: %b\n\n" % json.dumps({"id": "x" * 37, "object": "chunk", "model": "paced", **fields}).encode()
        writer.write(b"%x\r\n%b\r\n" % (len(event), event))

    writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
    send(choices=[{"delta": {"role": "assistant", "content": ""}}])
    for index in range(body["max_tokens"]):
        await asyncio.sleep(began + FIRST_SECONDS + index * BETWEEN_SECONDS - loop.time())
        send(choices=[{"delta": {"content": " word"}, "finish_reason": None}])
    if not body.get("break_off"):
        send(choices=[{"delta": {}, "finish_reason": "length"}])
    writer.write(b"0\r\n\r\n")
    writer.close()


async def _main():
    server = await asyncio.start_server(_answer, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_main())
