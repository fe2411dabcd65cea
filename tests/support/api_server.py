"""A stand-in for the part of the Kubernetes API that lists and watches EndpointSlices."""

import asyncio
import json

import yaml
from aiohttp import web

TOKEN = "demo-token"
_ROUTE = "/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"


def endpoint(address="127.0.0.1", pod="pod", **conditions):
    reference = {"targetRef": {"kind": "Pod", "name": "engine", "uid": pod}} if pod else {}
    return {"addresses": [address], "conditions": conditions, **reference}


def endpoint_slice(name, *endpoints, ports=None, family="IPv4"):
    """`ports` are by name."""
    return {
        "metadata": {"name": name},
        "addressType": family,
        "endpoints": list(endpoints) or None,
        "ports": [{"name": key, "port": port} for key, port in (ports or {"http": 8000}).items()],
    }


def write_kubeconfig(path, cluster, token, namespace):
    context = {"cluster": "test", "user": "test", "namespace": namespace}
    entries = {"cluster": cluster, "user": {"token": token}, "context": context}
    data = {f"{kind}s": [{"name": "test", kind: entry}] for kind, entry in entries.items()}
    path.write_text(yaml.safe_dump({**data, "current-context": "test"}))
    return path


class ApiServer:
    def __init__(self):
        self.port = 0
        self.status = 200
        self.lists = []  # The namespace and the Service of each.
        self.watches = {}  # A queue of lines for each that is open, with its Service.
        self._slices = {}  # By Service and name.
        self._history = []  # A version is a position in it.

    async def start(self):
        app = web.Application()
        app.router.add_get(_ROUTE, self._answer)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]

    async def stop(self):
        await self._runner.cleanup()

    def kubeconfig(self, path, token=TOKEN):
        cluster = {"server": f"http://127.0.0.1:{self.port}"}
        return str(write_kubeconfig(path, cluster, token, "of-context"))

    def put(self, engine, pod="pod", service="engines", announce=True, **conditions):
        """A slice for each engine, since they differ by port and not by address."""
        port = int(engine.url.rpartition(":")[2])
        body = endpoint_slice(str(port), endpoint(pod=pod, **conditions), ports={"http": port})
        self._slices[service, engine.url] = body
        if announce:
            self._announce(service, "MODIFIED", body)

    def delete(self, engine, service="engines"):
        self._announce(service, "DELETED", self._slices.pop((service, engine.url)))

    def send(self, line):
        for queue in self.watches:
            queue.put_nowait(line)

    def _announce(self, service, kind, body):
        line = json.dumps({"type": kind, "object": body})
        self._history.append((service, line))
        for queue, watched in self.watches.items():
            if watched == service:
                queue.put_nowait(line)

    async def _answer(self, request):
        service = request.query["labelSelector"].removeprefix("kubernetes.io/service-name=")
        known = request.headers.get("Authorization") == f"Bearer {TOKEN}"
        if not known or self.status != 200:
            return web.json_response({"kind": "Status"}, status=self.status if known else 401)
        if "watch" in request.query:
            return await self._watch(request, service)
        self.lists.append((request.match_info["namespace"], service))
        items = [body for (owner, _), body in self._slices.items() if owner == service]
        version = str(len(self._history))
        return web.json_response({"metadata": {"resourceVersion": version}, "items": items})

    async def _watch(self, request, service):
        queue, response = asyncio.Queue(), web.StreamResponse()
        for owner, line in self._history[int(request.query["resourceVersion"]) :]:
            if owner == service:
                queue.put_nowait(line)
        self.watches[queue] = service
        try:
            await response.prepare(request)
            while True:
                await response.write((await queue.get()).encode() + b"\n")
        finally:
            del self.watches[queue]
