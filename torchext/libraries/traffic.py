"""Sends a server on the virtual GPU the requests that reach the kernels which its warm-up leaves out.

A build's requests go through sizes and options in order. The gate's are drawn at random, from a fixed seed.
Two options are ours: `adapter` names a LoRA adapter, and `images` sends so many in a chat in place of tokens.
"""

import base64
import math
import random
import socket
import struct
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import httpx

from torchext._imports import when_imported
from torchext.lookup.role import Role
from torchext.patching import Patches
from torchext.processes import send
from torchext.rehearsal import messages

Options = Mapping[str, Any]

_SAMPLING: tuple[Options, ...] = (
    {"temperature": 1.0},
    {"temperature": 0.7, "seed": 1},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.7, "top_k": 40},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 40},
    {"temperature": 0.7, "top_p": 0.9, "seed": 1},
    {"temperature": 0.7, "min_p": 0.1},
    {"temperature": 1.0, "n": 2},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    {"logit_bias": {"3": 1.0}},
)
_LOGPROBS: tuple[Options, ...] = tuple({"logprobs": count} for count in range(21))
_HOST = "127.0.0.1"
_LARGE_BATCH = 512
_PIXELS = 14 * 14 // 2  # for each token of a request's length: half of the smallest usual patch
_SIDES = range(32, 2049)  # of an image
_NEW_TOKENS = 4
_GATES_ROUNDS = 25  # of two requests each
_PATIENCE = 1800  # seconds, for one answer


class Request(NamedTuple):
    prompts: int
    length: int
    options: Options = MappingProxyType({})
    prefix: int = 0  # so many of its tokens are those that other requests begin with


Plan = Callable[[int], Iterator[list[Request]]]  # takes the longest prompt; each list is sent together


def ladder(limit: int) -> list[int]:
    """Kernels are tuned for powers of two and the sizes halfway, and specialise on 1 and multiples of 16."""
    rungs = [size for power in range(limit.bit_length()) for size in (1 << power, 3 << power >> 1)]
    return sorted({size + odd for size in (*rungs, limit - 1) for odd in (0, 1) if 0 < size + odd <= limit})


def for_a_build(
    extra: Sequence[Options], longest: int, inputs: Sequence[Options] = ()
) -> Iterator[list[Request]]:
    """`extra` options change how tokens are chosen, and `inputs` what the model computes."""
    lengths, short = ladder(longest), min(longest, 3)
    yield from ([Request(1, length)] for length in lengths)
    yield from ([Request(size, short)] for size in (*ladder(_LARGE_BATCH // 4), _LARGE_BATCH))
    for length in lengths[::4]:
        yield from (
            [Request(1, length, prefix=shared)] for shared in (length, length, length - 1, length // 2)
        )
        yield [Request(3, short), Request(2, length)]
    for options in _SAMPLING:
        yield from ([Request(size, short, options)] for size in (1, 2, 5, 16, 33, 130))
    for options in (*_LOGPROBS, *extra):
        yield from ([Request(size, min(longest, size + 1), options)] for size in (1, 3, 16))
    for at, options in enumerate(inputs):
        if at == 0 or "images" in options:  # one adapter is as another
            yield from ([Request(1, length, options)] for length in lengths)
        if "adapter" in options:
            yield from ([Request(size, short, options)] for size in ladder(_LARGE_BATCH // 4)[at :: at + 1])
        for length in lengths[::4]:
            yield [Request(2, length, each) for each in ({}, *inputs[: at + 1])]


def for_the_gate(
    extra: Sequence[Options], longest: int, seed: int = 0, inputs: Sequence[Options] = ()
) -> Iterator[list[Request]]:
    chance = random.Random(seed)

    def request() -> Request:
        length = round(longest ** chance.random())
        prompts = round(min(_LARGE_BATCH // 4, 4 * longest // length) ** chance.random())
        chosen: list[Options] = [
            chance.choice([{}, *kind]) for kind in (_SAMPLING, _SAMPLING, [*_LOGPROBS, *extra])
        ]
        options = {name: value for each in chosen for name, value in each.items()}
        options |= chance.choice([{}, *inputs]) if inputs else {}
        if "images" in options:  # a chat spells the other options otherwise
            return Request(1, length, {"images": options["images"]})
        return Request(prompts, length, options, chance.choice([0, chance.randint(0, length)]))

    return ([request(), request()] for _ in range(_GATES_ROUNDS))


def exchange(port: int, plan: Plan) -> Iterator[tuple[Request, httpx.Response]]:
    """Sends the plan's requests to the server on that port of the loopback."""
    client = httpx.Client(base_url=f"http://{_HOST}:{port}/v1", timeout=_PATIENCE, trust_env=False)
    chance = random.Random(1)

    def post(path: str, request: Request) -> httpx.Response:
        options = dict(request.options)
        name = options.pop("adapter", model["id"])
        generation = {"max_tokens": _NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        if count := options.pop("images", 0):
            images = [_image(request.length * _PIXELS // count, chance) for _ in range(count)]
            chat = {"model": name, "messages": [{"role": "user", "content": images}]}
            return client.post("chat/completions" if path == "completions" else path, json=chat | generation)
        prompts = [
            [7] * request.prefix + chance.choices(range(10, 100), k=request.length - request.prefix)
            for _ in range(request.prompts)
        ]
        body = {"prompt": prompts, **generation, **options} if path == "completions" else {"input": prompts}
        return client.post(path, json={"model": name, **body})

    with client, ThreadPoolExecutor(8) as pool:
        model = client.get("models").raise_for_status().json()["data"][0]
        path = "embeddings" if post("completions", Request(1, 1)).status_code in (404, 501) else "completions"
        for requests in plan(model["max_model_len"] - 2 * _NEW_TOKENS):
            if path == "completions" or all(
                each.options.keys() <= {"adapter", "images"} for each in requests
            ):
                yield from zip(requests, pool.map(partial(post, path), requests), strict=True)


def _image(pixels: int, chance: random.Random) -> Options:
    """Of a new shape and colour, so that no cache has it."""
    stretch = chance.uniform(0.7, 1.4)
    width, height = (
        min(max(round(math.sqrt(pixels) * each), _SIDES[0]), _SIDES[-1]) for each in (stretch, 1 / stretch)
    )
    rows = zlib.compress((b"\0" + chance.randbytes(3) * width) * height)
    png = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0), b"IDAT" + rows, b"IEND"):
        png += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"},
    }


def drive(patches: Patches, role: Role, extra: Sequence[Options], inputs: Sequence[Options]) -> None:
    """An HTTP server that this process starts listens on the loopback alone, and gets the requests."""
    plan = partial(for_a_build if role is Role.BUILD else for_the_gate, extra, inputs=inputs)

    def privately(startup: Any) -> Any:
        async def start(server: Any, sockets: Any = None) -> None:
            hosts = {each.getsockname()[0] for each in sockets} if sockets else {server.config.host}
            await startup(server, sockets if hosts == {_HOST} else [socket.create_server((_HOST, 0))])
            port = server.servers[0].sockets[0].getsockname()[1]
            threading.Thread(target=_exercise, args=(port, plan), daemon=True).start()

        return start

    when_imported("uvicorn", lambda: patches.wrap(sys.modules["uvicorn"].Server, "startup", privately))


def _exercise(port: int, plan: Plan) -> None:
    answered: list[Request] = []
    refusals: dict[str, str] = {}
    try:
        for request, response in exchange(port, plan):
            send(messages.Serving())
            if response.is_success:
                answered.append(request)
            else:
                refusals.setdefault(", ".join(request.options) or "no option", response.text[:200])
                httpx.get(response.url.join("/health"), timeout=_PATIENCE, trust_env=False).raise_for_status()
    except (httpx.HTTPError, LookupError, ValueError) as error:
        send(messages.Served(0, f"{type(error).__name__}: {error}"))
        return
    for options, answer in refusals.items():
        send(messages.Note(f"the server refused a request with {options}: {answer}"))
    send(messages.Served(len(answered), _summary(answered)))


def _summary(answered: Sequence[Request]) -> str:
    batch = max((request.prompts for request in answered), default=0)
    length = max((request.length for request in answered), default=0)
    prefixes = sum(bool(request.prefix) for request in answered)
    options = dict.fromkeys(name for request in answered for name in request.options)
    return (
        f"of up to {batch} prompts and {length} tokens, {prefixes} with a shared prefix, "
        f"and with {', '.join(options) or 'no options'}"
    )
