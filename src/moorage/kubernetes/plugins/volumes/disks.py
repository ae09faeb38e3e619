"""What one volume means for placement: the nodes that reach it, the limit that it counts against, who may share it."""

from collections.abc import Iterator

from msgspec.structs import replace

from moorage.kubernetes.api.selectors import MATCHES_NOTHING
from moorage.kubernetes.plugins.volumes.objects import PersistentVolume, PodVolume, Source, StorageClass
from moorage.model.constraints import NODE_NAME, AllowedNodes, AnyOf, Requirement, Volume

EVERYWHERE: AnyOf = ((),)

# The built-in kinds of disk that CSI drivers now serve: the field of a volume, the old provisioner, the driver.
_MIGRATED = [
    ("aws_elastic_block_store", "kubernetes.io/aws-ebs", "ebs.csi.aws.com"),
    ("gce_persistent_disk", "kubernetes.io/gce-pd", "pd.csi.storage.gke.io"),
    ("azure_disk", "kubernetes.io/azure-disk", "disk.csi.azure.com"),
    ("cinder", "kubernetes.io/cinder", "cinder.csi.openstack.org"),
    ("portworx_volume", "kubernetes.io/portworx-volume", "pxd.portworx.com"),
]
_SUCCESSORS = {
    f"failure-domain.beta.kubernetes.io/{level}": f"topology.kubernetes.io/{level}" for level in ("zone", "region")
}
_ZONE_LABELS = [*_SUCCESSORS, *_SUCCESSORS.values()]
_OUTSIDE_ZONES = tuple(Requirement(key, "DoesNotExist") for key in _ZONE_LABELS)


def driver_of(storage_class: StorageClass) -> str:
    return next((driver for _, old, driver in _MIGRATED if old == storage_class.provisioner), storage_class.provisioner)


def attached_as(volume: PersistentVolume) -> Volume | None:
    """How it counts against a node's attach limit, if it does."""
    csi = volume.spec.csi
    return Volume(f"{csi.driver}/{csi.volume_handle}", csi.driver) if csi else _migrated(volume.spec)


def inline_volumes(source: PodVolume) -> Iterator[Volume]:
    """A disk that a pod names directly is shared on a node only by readers, and one of EBS not even by them."""
    if volume := _migrated(source):
        gce = source.gce_persistent_disk
        alone = source.aws_elastic_block_store or (gce and not gce.read_only)
        yield replace(volume, exclusive="node") if alone else volume
    elif iscsi := source.iscsi:
        yield Volume(f"iscsi/{iscsi.handle}", exclusive=None if iscsi.read_only else "node")
    elif rbd := source.rbd:
        for monitor in rbd.monitors:
            yield Volume(f"rbd/{monitor}/{rbd.pool}/{rbd.image}", exclusive=None if rbd.read_only else "node")


def nodes_reaching(volume: PersistentVolume) -> AnyOf:
    required = volume.spec.node_affinity.required
    if required is None:
        return EVERYWHERE
    # Kubernetes matches a volume against a node's labels alone.
    choice = tuple(tuple(each for each in term if each.key != NODE_NAME) for term in required.choice())
    if _migrated(volume.spec):
        # An old disk may name its zone by a label that nodes no longer carry.
        choice += tuple(tuple(replace(each, key=_SUCCESSORS.get(each.key, each.key)) for each in t) for t in choice)
    return tuple(term for term in dict.fromkeys(choice) if term != MATCHES_NOTHING)


def reaches_of(volume: PersistentVolume) -> Iterator[AllowedNodes]:
    """Where a bound volume can be used, by its node affinity and by its zone labels."""
    if (choice := nodes_reaching(volume)) != EVERYWHERE:
        yield AllowedNodes(choice)
    for key in _ZONE_LABELS:
        zones = frozenset(volume.metadata.labels.get(key, "").split("__"))
        if "" not in zones:
            choice = (_OUTSIDE_ZONES, (Requirement(key, "In", zones),))
            if key in _SUCCESSORS:
                choice += ((Requirement(key, "DoesNotExist"), Requirement(_SUCCESSORS[key], "In", zones)),)
            yield AllowedNodes(choice, "volume zone")


def _migrated(source: Source) -> Volume | None:
    for kind, _, driver in _MIGRATED:
        if disk := getattr(source, kind):
            return Volume(f"{driver}/{disk.handle}", driver)
    return None
