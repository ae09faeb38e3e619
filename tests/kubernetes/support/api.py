"""A small synchronous client for tests. Objects are plain dictionaries, and resources go by their plural names."""

import json
from urllib.parse import urlencode

import urllib3

from tests.kubernetes.support.builders import pod
from tests.support import eventually

GROUP_VERSIONS = [
    "/api/v1",
    "/apis/admissionregistration.k8s.io/v1",
    "/apis/apiextensions.k8s.io/v1",
    "/apis/apps/v1",
    "/apis/batch/v1",
    "/apis/coordination.k8s.io/v1",
    "/apis/node.k8s.io/v1",
    "/apis/policy/v1",
    "/apis/rbac.authorization.k8s.io/v1",
    "/apis/resource.k8s.io/v1",
    "/apis/resource.k8s.io/v1alpha3",
    "/apis/scheduling.k8s.io/v1",
    "/apis/storage.k8s.io/v1",
]


class ApiError(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


class Api:
    def __init__(self, url, authority, token, impersonation=()):
        self.url, self.authority, self.token = url, authority, token
        self.headers = urllib3.HTTPHeaderDict([("Authorization", f"Bearer {token}"), *impersonation])
        self.pool = urllib3.PoolManager(ca_certs=authority, maxsize=16, retries=False, timeout=60)
        self.resources = {}

    def as_user(self, user, groups=()):
        """A client that acts as this user, with the user's own rights (see `Lab.user`)."""
        impersonation = [("Impersonate-User", user), *(("Impersonate-Group", group) for group in groups)]
        # Python sends headers in Latin-1, and the server reads UTF-8.
        headers = [(key, value.encode().decode("latin-1")) for key, value in impersonation]
        return Api(self.url, self.authority, self.token, headers)

    def open(self, method, path, body=None, **query):
        """The unread response to one request."""
        headers = self.headers.copy()
        headers["Content-Type"] = "application/merge-patch+json" if method == "PATCH" else "application/json"
        content = None if body is None else json.dumps(body)
        url = f"{self.url}{path}?{urlencode(query)}"
        response = self.pool.request(method, url, body=content, headers=headers, preload_content=False)
        if response.status >= 400:
            raise ApiError(response.status, response.data.decode())
        return response

    def call(self, method, path, body=None, **query):
        return self.open(method, path, body, **query).json()

    def discover(self, group_version):
        """Learn the resources under a path such as `/apis/apps/v1`. Only custom resources need this call."""
        for resource in self.call("GET", group_version)["resources"]:
            self.resources[resource["name"]] = group_version, resource["namespaced"]

    def path(self, resource, name="", namespace="default"):
        """`name` may end in a subresource, as in `web/status`. No namespace means all of them."""
        if not self.resources:
            for group_version in GROUP_VERSIONS:
                self.discover(group_version)
        group_version, namespaced = self.resources[resource]
        scope = f"/namespaces/{namespace}" if namespaced and namespace else ""
        return f"{group_version}{scope}/{resource}/{name}".rstrip("/")

    def create(self, resource, body, **query):
        namespace = body["metadata"].get("namespace", "default")
        return self.call("POST", self.path(resource, namespace=namespace), body, **query)

    def admits(self, resource, body):
        """Whether webhooks would let the object be created."""
        try:
            return bool(self.create(resource, body, dryRun="All"))
        except ApiError as error:
            if "webhook" not in str(error):
                raise
            return False

    def replace(self, resource, body):
        metadata = body["metadata"]
        return self.call("PUT", self.path(resource, metadata["name"], metadata.get("namespace", "default")), body)

    def get(self, resource, name, namespace="default"):
        """The object, or None if there is none."""
        try:
            return self.call("GET", self.path(resource, name, namespace))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def list(self, resource, namespace=None, **query):
        return self.call("GET", self.path(resource, namespace=namespace), **query)["items"]

    def patch(self, resource, name, changes, namespace="default"):
        """A merge patch: None removes a key."""
        return self.call("PATCH", self.path(resource, name, namespace), changes)

    def delete(self, resource, name, namespace="default", **query):
        return self.call("DELETE", self.path(resource, name, namespace), **query)

    def add_priority_class(self, body):
        """It returns once pods may name the class: admission reads it from a cache."""
        self.create("priorityclasses", body)
        probe = pod("probe", priorityClassName=body["metadata"]["name"])
        eventually(lambda: self.create("pods", probe, dryRun="All"), not_yet=(ApiError,))

    def add_namespace(self, name, **metadata):
        """Make a namespace that takes pods at once."""
        self.create("namespaces", {"metadata": {"name": name, **metadata}})
        try:
            self.create("serviceaccounts", {"metadata": {"name": "default", "namespace": name}})
        except ApiError as error:
            if error.status != 409:  # The controller was quicker.
                raise

    def node_of(self, pod, namespace="default"):
        """The node that a pod is bound to, or None."""
        return self.get("pods", pod, namespace)["spec"].get("nodeName")

    def placements(self, namespace=None):
        """The node of every bound pod, by the pod's name."""
        pods = self.list("pods", namespace, fieldSelector="spec.nodeName!=")
        return {pod["metadata"]["name"]: pod["spec"]["nodeName"] for pod in pods}

    def condition(self, pod, kind="PodScheduled", namespace="default"):
        """One of a pod's conditions, or an empty dictionary."""
        conditions = self.get("pods", pod, namespace)["status"].get("conditions", ())
        return next((condition for condition in conditions if condition["type"] == kind), {})

    def events(self, name, namespace="default"):
        """The Events about an object, in the core format (`reason`, `message`, `type`)."""
        return self.list("events", namespace, fieldSelector=f"involvedObject.name={name}")
