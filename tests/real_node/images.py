"""Container images as archives that `ctr images import` reads. No container engine is needed to make them."""

import hashlib
import io
import json
import tarfile


def layer(directory):
    """The bytes of a layer that holds what is in `directory`, all of it root's."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for entry in sorted(directory.iterdir()):
            archive.add(entry, entry.name, filter=lambda info: info.replace(uid=0, gid=0, deep=False))
    return content.getvalue()


def write_archive(path, layers, configs):
    """One image for each name in `configs`, with settings such as `Entrypoint`. They share the layers."""
    files = {f"{hashlib.sha256(content).hexdigest()}.tar": content for content in layers}
    names = list(files)
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{name.removesuffix('.tar')}" for name in names]}
    manifest = []
    for number, (image, config) in enumerate(configs.items()):
        description = {"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs}
        files[f"{number}.json"] = json.dumps(description).encode()
        manifest.append({"Config": f"{number}.json", "RepoTags": [image], "Layers": names})
    files["manifest.json"] = json.dumps(manifest).encode()
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
