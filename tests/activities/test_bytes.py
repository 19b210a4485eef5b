"""Files and forms arrive as they were meant."""

import threading
from base64 import b64decode, b64encode
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import pytest

from tests.support.flows import call, flow

PDF = b"%PDF-1.4\r\n" + bytes(range(256))
FILES = {
    "/a.pdf": ("application/pdf", PDF),
    "/ascii.pdf": ("application/pdf", b"%PDF-1.4"),
    "/mislabelled": ("text/plain", PDF),
    "/unlabelled": ("application/octet-stream", b"a\0b"),
    "/a.json": ("application/json", b'\xef\xbb\xbf{"a":  1.0}'),
}
BODY = "{{ steps.get.body }}"


@pytest.fixture
def site():
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            if self.command == "POST":
                server.posts.append(
                    (self.headers["content-type"], self.rfile.read(int(self.headers["content-length"])))
                )
            kind, content = FILES.get(self.path, ("text/plain", b"fine"))
            self.send_response(404 if self.path == "/gone" else 200)
            self.send_header("content-type", kind)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.url, server.posts = f"http://127.0.0.1:{server.server_port}", []
        yield server
        server.shutdown()


def get(site, path, **fields):
    return {"id": "get", "type": "http", "url": site.url + path, **fields}


def post(site, body, kind=None, **fields):
    headers = {"Content-Type": kind} if kind else {}
    return {"id": "post", "type": "http", "method": "POST", "url": site.url, "body": body, "headers": headers, **fields}


@pytest.mark.parametrize("path", FILES)
async def test_a_download_reaches_a_request_and_a_tool_exactly(project, site, ledger, path):
    steps = [get(site, path, binary=path == "/a.json"), post(site, BODY), call("tool", "echo", text=BODY)]
    assert (await project.run(flow(ledger, *steps))).status == "completed"
    assert site.posts == [FILES[path]]
    assert b64decode(ledger.calls()[0]["arguments"]["text"]) == FILES[path][1]


async def test_b64encode_takes_bytes(project, site):
    record = await project.run(flow(None, get(site, "/a.pdf"), output="{{ steps.get.body | b64encode }}"))
    assert b64decode(record.output) == PDF


async def test_each_row_keeps_its_download_in_one_column(project, site):
    steps = [
        get(site, "/{{ row.file }}", for_each="{{ rows }}"),
        post(site, {"file": "{{ row['get'] }}"}, for_each="{{ steps.get.rows }}"),
    ]
    await project.run(flow(None, *steps), rows=[{"file": "a.pdf"}])
    assert site.posts == [("application/json", b'{"file":"%b"}' % b64encode(PDF))]


async def test_a_download_is_saved_but_not_by_a_dry_run_an_error_or_a_path_from_data(project, site):
    file = project.directory / "in" / "a"
    project.write(flow(None, get(site, "/{{ input.get }}", save_to="in/{{ input.name }}", accept_errors=True)))
    await project.run(None, {"get": "a.pdf", "name": "a"}, dry_run=True)
    assert not file.exists()
    record = await project.run(None, {"get": "a.pdf", "name": "a"})
    assert record.output["body"] == {"path": str(file), "size": len(PDF)}
    assert (await project.run(None, {"get": "gone", "name": "a"})).output["status"] == 404
    assert file.read_bytes() == PDF
    assert (await project.run(None, {"get": "a.pdf", "name": "../../a"})).error.code == "blocked"


async def test_a_write_whose_answer_cannot_be_saved_is_not_sent_again(project, site):
    (project.directory / "file").touch()
    record = await project.run(flow(None, post(site, "x", save_to="file/a")))
    assert "cannot be written" in record.error.message
    await project.retry(record.id)
    assert len(site.posts) == 1


async def test_a_forms_content_type_gives_a_form(project, site):
    body = {"a": "Zoë & co=1", "b": [1, True], "c": {"d": [{"e": 1.5}]}, "f": None}
    await project.run(flow(None, post(site, body, "application/x-www-form-urlencoded")))
    assert parse_qsl(site.posts[0][1].decode()) == [
        ("a", "Zoë & co=1"),
        ("b", "1"),
        ("b", "true"),
        ("c[d][0][e]", "1.5"),
    ]
    record = await project.run(flow(None, post(site, [1], "application/x-www-form-urlencoded")))
    assert (record.error.code, len(site.posts)) == ("invalid_arguments", 1)


async def test_a_multipart_form_carries_a_file(project, site):
    await project.run(flow(None, get(site, "/a.pdf"), post(site, {"title": "é", "file": BODY}, "multipart/form-data")))
    [(kind, content)] = site.posts
    parts = message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + content).get_payload()
    assert [(part.get_filename(), part.get_payload(decode=True)) for part in parts] == [
        (None, "é".encode()),
        ("a.pdf", PDF),
    ]
