"""Sends a server on the virtual GPU the requests that reach the kernels which its warm-up leaves out.

A build's requests go through sizes and options in order. The gate's are drawn at random, from a fixed seed.
"""

import random
import socket
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx

from torchext._imports import when_imported
from torchext.patching import Patches
from torchext.processes import send
from torchext.virtual import messages

Options = Mapping[str, Any]

_SAMPLING: tuple[Options, ...] = (
    {"temperature": 1.0},
    {"temperature": 0.7, "seed": 1},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.7, "top_k": 40},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 40},
    {"temperature": 0.7, "min_p": 0.1},
    {"temperature": 1.0, "n": 2},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    {"logit_bias": {"3": 1.0}},
)
_LOGPROBS: tuple[Options, ...] = tuple({"logprobs": count} for count in range(21))
_LARGEST_BATCH = 1024
_GATES_ROUNDS = 25  # of two requests each
_PATIENCE = 1800  # seconds, for one answer


class Request(NamedTuple):
    prompts: int
    length: int
    options: Options = {}
    prefix: int = 0  # so many of its tokens are those that other requests begin with


def _ladder(limit: int) -> list[int]:
    """Kernels are tuned for powers of two and for the sizes halfway, and specialise on 1 and on multiples of 16."""
    rungs = [size for power in range(limit.bit_length()) for size in (1 << power, 3 << power >> 1)]
    return sorted({size + odd for size in (*rungs, limit - 1) for odd in (0, 1) if 0 < size + odd <= limit})


def for_a_build(longest: int, extra: Sequence[Options]) -> Iterator[list[Request]]:
    """Those of one list are sent together."""
    lengths, batches = _ladder(longest), _ladder(_LARGEST_BATCH)
    short = min(longest, 3)
    yield from ([Request(1, length)] for length in lengths)
    yield from ([Request(size, short)] for size in batches)
    yield from (
        [Request(1, length, prefix=length - rest)] for length in lengths[::4] for rest in (0, 1, length // 2)
    )
    yield from ([Request(3, short), Request(2, length)] for length in lengths[::4])
    for options in _SAMPLING:
        yield from ([Request(size, short, options)] for size in batches[::3])
    for options in (*_LOGPROBS, *extra):
        yield from ([Request(size, min(longest, size + 1), options)] for size in (1, 3, 16))


def for_the_gate(longest: int, extra: Sequence[Options]) -> Iterator[list[Request]]:
    chance = random.Random(0)

    def request() -> Request:
        length = round(longest ** chance.random())
        prompts = round(min(_LARGEST_BATCH // 4, max(1, 4 * longest // length)) ** chance.random())
        chosen = [chance.choice([{}, *kind]) for kind in (_SAMPLING, _SAMPLING, [*_LOGPROBS, *extra])]
        options = {name: value for each in chosen for name, value in each.items()}
        return Request(prompts, length, options, chance.choice([0, chance.randint(0, length)]))

    return ([request(), request()] for _ in range(_GATES_ROUNDS))


is_gate = False


def announce() -> None:
    send(messages.Serving())


def drive(patches: Patches, extra: Sequence[Options]) -> None:
    """An HTTP server that this process starts listens on a free port of the loopback, and gets the requests."""

    def privately(startup: Any) -> Any:
        async def start(server: Any, sockets: Any = None) -> None:
            listener = socket.create_server(("127.0.0.1", 0))
            port = listener.getsockname()[1]
            await startup(server, [listener])
            threading.Thread(target=_send_all, args=(port, extra), daemon=True).start()

        return start

    when_imported("uvicorn", lambda: patches.wrap(sys.modules["uvicorn"].Server, "startup", privately))


def _send_all(port: int, extra: Sequence[Options]) -> None:
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}/v1", timeout=_PATIENCE, trust_env=False
        ) as client:
            answered = exercise(client, for_the_gate if is_gate else for_a_build, extra)
    except (httpx.HTTPError, LookupError, ValueError) as error:
        send(messages.Served(0, f"{type(error).__name__}: {error}"))
    else:
        send(messages.Served(len(answered), _summary(answered)))


def exercise(client: httpx.Client, plan: Any, extra: Sequence[Options]) -> list[Request]:
    """Returns those that were answered."""
    model = client.get("models").raise_for_status().json()["data"][0]
    chance, answered, new_tokens = random.Random(1), [], 4

    def post(request: Request, path: str) -> httpx.Response:
        prompts = [
            [7] * request.prefix + chance.choices(range(10, 100), k=request.length - request.prefix)
            for _ in range(request.prompts)
        ]
        generation = {"prompt": prompts, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        body = {**generation, **request.options} if path == "completions" else {"input": prompts}
        return client.post(path, json={"model": model["id"], **body})

    path = "embeddings" if post(Request(1, 1), "completions").status_code in (404, 501) else "completions"
    with ThreadPoolExecutor(2) as pool:
        for requests in plan(model["max_model_len"] - new_tokens - 1, extra):
            for request, response in zip(requests, pool.map(post, requests, [path] * 2), strict=False):
                if response.is_success:
                    answered.append(request)
                else:
                    send(
                        messages.Note(
                            f"a request with {', '.join(request.options) or 'no option'} got {response.status_code}: {response.text[:200]}"
                        )
                    )
            announce()
    return answered


def _summary(answered: Sequence[Request]) -> str:
    options = dict.fromkeys(name for request in answered for name in request.options)
    batch, length = (max((request[at] for request in answered), default=0) for at in (0, 1))
    prefixes = sum(bool(request.prefix) for request in answered)
    return (
        f"of up to {batch} prompts and {length} tokens, {prefixes} with a shared prefix; "
        f"options: {', '.join(options) or 'none'}"
    )
