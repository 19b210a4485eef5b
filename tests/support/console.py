"""The console on a port, and a client that fills in its forms as a browser without JavaScript would."""

import asyncio
import csv
import io
import json
import re
from contextlib import asynccontextmanager
from html.parser import HTMLParser

import httpx2
import pytest

from chainstay.cli import host_console
from chainstay.listening import open_port, url_of
from tests.support.project import until
from tests.support.servers import free_port

TOKEN = "made-up-console-token"


class Page(HTMLParser):
    """`text` is what a reader sees, `links` are by their text, and `rows` has the text of each row of each table."""

    def __init__(self, response):
        super().__init__()
        self.response, self.status, self.url = response, response.status_code, response.url
        self.links, self.forms, self.rows, self.tags = {}, [], [], []
        self._said, self._open, self._control = [], {}, None
        self.feed(response.text)
        self.text = self._since(0)

    def _since(self, start):
        return " ".join("".join(self._said[start:]).split())

    def handle_starttag(self, tag, attributes):
        given = {name: value or "" for name, value in attributes}
        self.tags.append((tag, given))
        self._said.append(" " * (tag not in ("a", "code", "strong", "time", "del", "ins")))
        self._open[tag] = (len(self._said), given)
        fields = self.forms[-1]["fields"] if self.forms else {}
        if tag == "form":
            self.forms.append({"fields": {}, **given})
        elif tag == "input" and (given.get("type") not in ("radio", "checkbox", "file") or "checked" in given):
            fields[given["name"]] = given.get("value", "")
        elif tag == "option" and ("selected" in given or self._open["select"][1]["name"] not in fields):
            fields[self._open["select"][1]["name"]] = given.get("value", "")

    def handle_endtag(self, tag):
        start, given = self._open.pop(tag, (0, {}))
        if tag == "a" and given:
            self.links.setdefault(self._since(start), given["href"])
        elif tag == "textarea":
            self.forms[-1]["fields"][given["name"]] = "".join(self._said[start:])[1:].replace("\n", "\r\n")
        elif tag == "tr" and "data-rows" in self._open.get("tbody", (0, {}))[1]:
            self.rows.append(self._since(start))

    def handle_data(self, data):
        self._said.append(data)

    @property
    def form(self):
        """The one that changes something."""
        return next(form for form in self.forms if "data-send" in form)


class Visitor:
    def __init__(self, url, token=None):
        self.url = url
        headers = {"Authorization": f"Bearer {token}", "X-Forwarded-User": "Olga"} if token else {}
        self.http = httpx2.AsyncClient(
            base_url=url, headers=headers, follow_redirects=True, trust_env=False, timeout=60, verify=False
        )

    async def get(self, path, status=200, /, **query):
        page = Page(await self.http.get(path, params=query or None))
        assert page.status == status, page.text
        return page

    async def follow(self, page, words, status=200):
        return await self.get(next(href for text, href in page.links.items() if text.startswith(words)), status)

    async def sees(self, path, words, **query):
        """The page, once it has these words."""

        async def found():
            page = await self.get(path, **query)
            return page if words in page.text else None

        return await until(found)

    async def submit(self, page, fields=None, *, files=None, status=200, **more):
        data = page.form["fields"] | (fields or {}) | more
        answer = Page(await self.http.post(page.form.get("action", page.url), data=data, files=files))
        assert status in (None, answer.status), answer.text
        return answer

    async def table(self, path):
        response = await self.http.get(path)
        assert response.status_code == 200, response.text
        return list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"))))

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.http.aclose()


@asynccontextmanager
async def serving(project, listener=None, token=TOKEN, **settings):
    """A console in this process, as `worker --web` has it, with a visitor who has the token."""
    listener = listener or open_port("127.0.0.1", free_port(), "")
    runs, stop = await project.connect(**{"web_url": url_of(listener)} | settings), asyncio.Event()
    served = asyncio.create_task(host_console.serve(runs, listener, stop, token, project.settings.task_queue))
    try:
        async with Visitor(url_of(listener), token) as visitor:
            yield visitor
    finally:
        stop.set()
        await served


@pytest.fixture
async def console(idle_project):
    """With a worker whose links lead to it."""
    async with serving(idle_project) as visitor, idle_project.worker(web_url=visitor.url):
        yield visitor


async def open_ui(project, *arguments):
    """Starts `chainstay ui`, and gives its process and what it printed."""
    with (project.directory / "ui.log").open("a") as log:
        process = project.spawn("ui", "--json", *arguments, stderr=log)
    line = await asyncio.to_thread(process.stdout.readline)
    assert line, (project.directory / "ui.log").read_text()
    return process, json.loads(line)


def tell_by_http(project, web):
    """Saves the flow `tell`, which posts each link to the echo server."""
    post = {"id": "post", "type": "http", "method": "POST", "url": web.url, "body": {"text": "See {{ input.url }}."}}
    project.write({"steps": [post]}, "tell")


async def link_from(web, number=0):
    await until(lambda: len(web.seen) > number)
    return re.search(r"See (\S+)\.", web.seen[number]["body"])[1]
