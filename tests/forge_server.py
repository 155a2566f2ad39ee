"""A local server with the parts of GitHub's and GitLab's APIs that the real `gh` and `glab` use for swarm-ray."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import UnixStreamServer
from tempfile import TemporaryDirectory
from urllib.parse import parse_qs, urlsplit

GITHUB_URL = "http://github.localhost/acme/shop"
GITLAB_URL = "http://code.localhost/acme/shop"
ISSUE = {"title": "Export the ledger", "body": "Write a.txt and b.txt."}
_QUIET_ENV = {
    "GH_TELEMETRY": "false",
    "GH_NO_UPDATE_NOTIFIER": "1",
    "GLAB_SEND_TELEMETRY": "false",
    "GLAB_CHECK_UPDATE": "false",
}


class ForgeServer:
    """`pull_requests` holds dicts with `number`, `head`, `base`, `title`, `body` and `state`."""

    def __init__(self):
        self.pull_requests = []
        self.environ = {}

    def respond_as_github(self, _method, path, request):
        if path.endswith("/forks"):
            return {"name": path.split("/")[-2], "owner": {"login": "acme"}}
        query, variables = request["query"], request.get("variables", {})
        values = variables.get("input", {})
        records = [
            item
            | {"id": str(item["number"]), "url": f"{GITHUB_URL}/pull/{item['number']}", "headRefName": item["head"]}
            for item in self.pull_requests
        ]
        if "createPullRequest" in query:
            item = self._add_pull_request(values["headRefName"], values["baseRefName"], values["title"], values["body"])
            pull_request = {"id": str(item["number"]), "url": f"{GITHUB_URL}/pull/{item['number']}"}
            return {"data": {"createPullRequest": {"pullRequest": pull_request}}}
        if "updatePullRequest" in query:
            self.pull_requests[int(values["pullRequestId"]) - 1]["body"] = values["body"]
            return {"data": {}}
        if "pullRequests(" in query:
            head = variables.get("headBranch") or variables.get("headRefName")
            nodes = [record for record in reversed(records) if record["head"] == head]
            repository = {"pullRequests": {"nodes": nodes, "totalCount": len(nodes)}}
        elif "PullRequestProjectItems" in query:
            repository = {"pullRequest": {}}
        elif "pullRequest(" in query:
            repository = {"pullRequest": records[variables["pr_number"] - 1]}
        elif "issueOrPullRequest" in query:
            repository = {"hasIssuesEnabled": True, "issue": ISSUE | {"__typename": "Issue"}}
        else:
            repository = {"id": "1", "name": "shop", "owner": {"login": "acme"}, "defaultBranchRef": {"name": "main"}}
        return {"data": {"repository": repository}}

    def respond_as_gitlab(self, method, path, request):
        url = urlsplit(path)
        if "/issues/" in url.path:
            return {"id": 7, "iid": 7, "title": ISSUE["title"], "description": ISSUE["body"]}
        if match := re.search(r"/merge_requests/(\d+)$", url.path):
            item = self.pull_requests[int(match[1]) - 1]
            item["body"] = request.get("description", item["body"])
            return _to_merge_request(item)
        if url.path.endswith("/merge_requests") and method == "POST":
            keys = ("source_branch", "target_branch", "title", "description")
            return _to_merge_request(self._add_pull_request(*(request[key] for key in keys)))
        if url.path.endswith("/merge_requests"):
            [head] = parse_qs(url.query)["source_branch"]
            return [_to_merge_request(item) for item in reversed(self.pull_requests) if item["head"] == head]
        project = {"id": 1, "path_with_namespace": "acme/shop", "default_branch": "main", "web_url": GITLAB_URL}
        project |= {
            "http_url_to_repo": f"{GITLAB_URL}.git",
            "path": "shop",
            "namespace": {"path": "acme", "full_path": "acme"},
        }
        return project | {"merge_requests_enabled": True, "merge_requests_access_level": "enabled"}

    def _add_pull_request(self, head, base, title, body):
        item = {"number": len(self.pull_requests) + 1, "head": head, "base": base, "title": title, "body": body}
        self.pull_requests.append(item | {"state": "OPEN"})
        return self.pull_requests[-1]


def _to_merge_request(item):
    return {
        "id": item["number"],
        "iid": item["number"],
        "title": item["title"],
        "description": item["body"],
        "source_branch": item["head"],
        "created_at": "2020-01-01T00:00:00Z",
        "state": {"OPEN": "opened", "MERGED": "merged"}[item["state"]],
        "web_url": f"{GITLAB_URL}/-/merge_requests/{item['number']}",
    }


@contextmanager
def serve_forge(program, config_directory):
    """Yield a `ForgeServer` whose `environ` sends every request of `program`, "gh" or "glab", to it."""
    forge = ForgeServer()
    respond = forge.respond_as_github if program == "gh" else forge.respond_as_gitlab

    class RequestHandler(BaseHTTPRequestHandler):
        def handle_request(self):
            request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            body = json.dumps(respond(self.command, self.path, request)).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_PUT = handle_request

        def log_message(self, *_):
            """Disable the access log."""

    with TemporaryDirectory() as socket_directory:  # A socket's path has a limit of about 100 bytes.
        if program == "gh":
            server = UnixStreamServer(f"{socket_directory}/api", RequestHandler)
            config = {"version": "1", "http_unix_socket": server.server_address}
            variables = {"GH_CONFIG_DIR": str(config_directory), "GH_HOST": "github.localhost", "GH_TOKEN": "test"}
        else:
            server = HTTPServer(("127.0.0.1", 0), RequestHandler)
            host = {"api_host": f"127.0.0.1:{server.server_port}", "api_protocol": "http", "token": "test"}
            config = {"host": "code.localhost", "hosts": {"code.localhost": host}}
            variables = {"GLAB_CONFIG_DIR": str(config_directory)}
        (config_directory / "config.yml").touch(0o600)
        (config_directory / "config.yml").write_text(json.dumps(config))
        forge.environ = _QUIET_ENV | variables
        with server:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            try:
                yield forge
            finally:
                server.shutdown()
