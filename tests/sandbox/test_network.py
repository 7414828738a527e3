"""A command reaches its own servers and what the user allows. The tests hold each address here."""

import secrets
import select
import socket
import sys
from contextlib import ExitStack

import pytest

from support.sandbox import confined, in_namespaces, python, static
from torchext.errors import UnsupportedError, UsageError
from torchext.sandbox.access import Access, Refusal, Rule

REFUSED = "Connection refused"


@pytest.fixture
def others(tmp_path):
    """Another program's sockets: reach.c's arguments, their addresses, and which have been reached."""
    with ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        (udp := stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))).bind(("127.0.0.1", 0))
        path, abstract = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2))
        name = secrets.token_hex(8)
        for each, address in ((path, str(tmp_path / "s")), (abstract, f"\0{name}")):
            each.bind(address)
            each.listen()
        ports = [each.getsockname()[1] for each in (tcp, udp)]
        words = ["tcp", ports[0], "unix", tmp_path / "s", "unix", f"@{name}"]
        words += [word for how in ("udp", "sendto", "sendmsg", "sendmmsg") for word in (how, ports[1])]
        addresses = [*(f"127.0.0.1:{port}" for port in ports), str(tmp_path / "s"), f"@{name}"]
        yield words, addresses, lambda: select.select([tcp, udp, path, abstract], [], [], 0)[0]


@pytest.mark.parametrize("is_container", [False, True])
def test_a_static_program_reaches_its_own_server_and_no_other(others, is_container):
    words, addresses, reached = others
    wrapper = [static("container")] if is_container else []
    done = confined(static("reach"), "own", 0, *words, "fastopen", words[1], wrapper=wrapper)
    assert done.output.splitlines() == ["done", *[REFUSED] * 8]
    assert (done.refused, reached()) == (set(addresses), [])


@pytest.mark.parametrize("chosen", [slice(0, 1), slice(2, 4), slice(4), None])
def test_the_flag_that_a_refusal_gives_opens_that_address_alone(others, chosen):
    words, addresses, reached = others
    done = confined(static("reach"), *words, allow=addresses[chosen] if chosen else "all")
    opened = addresses[chosen or slice(4)]
    assert (done.refused, len(reached())) == ({*addresses} - {*opened}, len(opened))


def test_without_the_kernels_help_it_takes_the_users_consent():
    wrapper = [static("container"), "--old"]
    with pytest.raises(
        UnsupportedError, match=r"(?s)cannot keep the command from the network.*--allow-host all"
    ):
        confined("true", wrapper=wrapper)
    assert confined("echo", "ran", wrapper=wrapper, allow="all").output == "ran\n"


def test_its_processes_reach_each_other_in_every_way(tmp_path):
    code = """
import multiprocessing, os, socket, subprocess, sys
with socket.socket() as early:  # a client may ask before its server is up
    early.bind(("127.0.0.1", 0))
    print(socket.socket().connect_ex(address := early.getsockname()))
    early.listen()
    subprocess.run([sys.executable, "-c", f"import socket; socket.create_connection({address})"], check=True)
with socket.create_server(("", 0)) as server:
    for name in ("localhost", socket.gethostname(), "0.0.0.0", "127.0.0.2"):
        socket.create_connection((name, server.getsockname()[1]))
os.makedirs(deep := "d" * 90)
for name in ("near.sock", f"{deep}/far.sock", f"\\0{os.getcwd()}"):
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind(name)
        server.listen()
        client.connect(name)
        socket.socket(socket.AF_UNIX).connect(server.getsockname())
server, client = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
server.bind(("127.0.0.1", 0))
client.sendto(b"there", server.getsockname())
server.sendto(*server.recvfrom(9))
with multiprocessing.Manager() as manager:
    print(client.recv(9), manager.list([1])[0], os.path.exists("near.sock"))
"""
    done = python(code, cwd=tmp_path)
    assert (done.output, done.refused, [*tmp_path.iterdir()]) == ("111\nb'there' 1 True\n", set(), [])


def test_a_refusal_names_the_host_that_the_program_named(others):
    port, reached = others[0][1], others[2]
    code = f"import socket; print(socket.socket().connect_ex(('localhost', {port})))"
    assert Refusal(f"localhost:{port} (127.0.0.1:{port})", f"localhost:{port}", "python") in [
        Refusal(each.what, each.allow, each.program[:6])
        for each in python(code).messages
        if isinstance(each, Refusal)
    ]
    assert not reached()
    assert python(code, allow=f"localhost:{port}").output == "0\n"
    assert confined(static("reach"), "tcp", port, allow=f"localhost:{port}").output == "done\n"


def test_a_port_where_nothing_listens_is_told_from_one_that_allow_host_would_open(others):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        ports = others[0][1], held.getsockname()[1]
        done = python(f"import socket; [socket.socket().connect_ex(('127.0.0.1', p)) for p in {ports}]")
    cures = [each.cure for each in done.messages if isinstance(each, Refusal)]
    assert [cure.split()[0] for cure in cures] == ["--allow-host", "nothing"]


def test_a_look_up_of_localhost_that_fails_anyway_is_no_refusal():
    done = confined(sys.executable, "-c", "import socket; socket.getaddrinfo('localhost', 'no-such-service')")
    assert ("gaierror" in done.output, done.refused) == (True, set())


def test_a_name_is_looked_up_only_if_it_is_allowed_and_then_leads_to_its_server(tmp_path):
    """In a network and with a name server of the test's own."""
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.53")
    (tmp_path / "world.py").write_text("""
import socket, subprocess, sys, threading
store, names = socket.create_server(("127.0.0.7", 9000)), socket.socket(type=socket.SOCK_DGRAM)
names.bind(("127.0.0.53", 53))
def answer():
    while True:
        query, asker = names.recvfrom(512)
        print(query[13 : 13 + query[12]].decode(), file=open("asked", "a"))
        question = query[12 : query.index(0, 12) + 5]
        record = bytes.fromhex("c00c000100010000000000047f000007") * (question[-3] == 1)
        head = query[:2] + bytes([0x81, 0x80, 0, 1, 0, bool(record), 0, 0, 0, 0])
        names.sendto(head + question + record, asker)
threading.Thread(target=answer, daemon=True).start()
subprocess.run(["mount", "--bind", "resolv.conf", "/etc/resolv.conf"], check=True)
subprocess.run(sys.argv[1:], check=True)
""")
    code = """
import socket, urllib.request
def attempt(function, *arguments):
    try:
        function(*arguments)
        print("reached")
    except OSError:
        print("refused")
for address in (("bucket.store.test", 9000), ("bucket.store.test", 9001), ("queue.test", 9000)):
    attempt(socket.create_connection, address)
attempt(urllib.request.urlopen, "https://hooks.test/x")
(own := socket.socket(type=socket.SOCK_DGRAM)).connect(("127.0.0.53", 80))
print(own.getsockname()[0])
"""
    wrapper = [*in_namespaces("-Urnm"), sys.executable, "world.py"]
    done = python(code, wrapper=wrapper, cwd=tmp_path, allow="*.store.test:9000")
    assert done.output.split() == ["reached", "refused", "refused", "refused", "127.0.0.1"]
    assert done.refused == {"bucket.store.test:9001", "queue.test:9000", "hooks.test:443", "127.0.0.53:80"}
    assert set((tmp_path / "asked").read_text().split()) == {"bucket"}


def test_another_machine_cannot_reach_its_server(tmp_path):
    """The other machine is a namespace of the test's own."""
    (tmp_path / "world.sh").write_text(f"""
unshare -n sh -c 'touch up; until ip link set far up 2>/dev/null; do sleep 0.02; done
    ip addr add 10.77.0.2/24 dev far; exec "$0" client.py' {sys.executable} >said &
until [ -e up ]; do sleep 0.02; done
ip addr add 10.77.0.1/32 dev lo
ip link add near type veth peer far netns $!; ip addr add 10.77.0.1/24 dev near; ip link set near up
"$@"; wait
""")
    (tmp_path / "client.py").write_text("""
import socket, time
for _ in range(1000):
    if not (client := socket.socket()).connect_ex(("10.77.0.1", 8000)):
        break
    time.sleep(0.02)
print(client.recv(9))
""")
    code = """
import os, socket, threading, time
def serve(server):
    while True:
        server.accept()[0].sendall(b"zeros")
threading.Thread(target=serve, args=[socket.create_server(("", 8000))], daemon=True).start()
print(socket.create_connection(("10.77.0.1", 8000)).recv(9))
while not os.path.getsize("said"):
    time.sleep(0.02)
"""
    done = python(code, wrapper=[*in_namespaces("-Urn"), "sh", "world.sh"], cwd=tmp_path)
    assert (done.output, (tmp_path / "said").read_text()) == ("b'zeros'\n", "b''\n")


@pytest.mark.parametrize(
    ("text", "rules"),
    [
        ("Store.Example.", [Rule("store.example")]),
        (" a:9000, b ", [Rule("a", 9000), Rule("b")]),
        ("https://me:p,w@store.example:8443/bucket?x", [Rule("store.example", 8443)]),
        ("[::1]:80", [Rule("::1", 80)]),
        ("::1", [Rule("::1")]),
        ("10.0.0.0/8", [Rule("10.0.0.0/8")]),
        ("6379", [Rule("localhost", 6379)]),
        ("unix:///no/such.sock", [Rule("/no/such.sock")]),
    ],
)
def test_an_address_is_read_as_people_write_it(text, rules):
    assert Access.parse(text) == Access(tuple(rules))


@pytest.mark.parametrize(
    "text", ["", "a:b", "a:0", "a:70000", "s3://bucket", "a b", "[x]:1", "a\0", "x" * 999 + "!"]
)
def test_what_is_no_address_is_refused(text):
    with pytest.raises(UsageError, match="--allow-host cannot read"):
        Access.parse([text])
